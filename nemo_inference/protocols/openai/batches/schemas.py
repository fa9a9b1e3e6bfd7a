"""The bodies, forms and query strings of `/v1/files` and `/v1/batches`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from nemo_inference.protocols.openai.batches.requests import Url
from nemo_inference.protocols.openai.schemas import OpenAIBody

_Seconds = Annotated[int, Field(ge=3600, le=30 * 86_400)]


class Expiry(OpenAIBody):
    anchor: Literal["created_at"]
    seconds: _Seconds


class BatchBody(OpenAIBody):
    input_file_id: str
    endpoint: Url
    completion_window: Literal["24h"] = "24h"
    metadata: (
        Annotated[
            dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
        ]
        | None
    ) = None
    output_expires_after: Expiry | None = None


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Upload(_Fields):
    file: str = Field(max_length=1024, json_schema_extra={"format": "binary"})  # here, its name
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: _Seconds | None = Field(None, alias="expires_after[seconds]")


class BatchPage(_Fields):
    after: str = ""
    limit: int = Field(20, ge=1, le=100)


class FilePage(BatchPage):
    limit: int = Field(10_000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""
