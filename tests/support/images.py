"""A tiny random model that takes images, images to send it, and transformers' answers."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.models import byte_level_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE_TOKENS = 16
# As some of this family's templates do, it loses content that is a plain string.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_TEXT = {"hidden_size": 48, "intermediate_size": 84, "num_attention_heads": 4, "num_key_value_heads": 2}
_TOWER = {"hidden_size": 24, "intermediate_size": 400, "num_attention_heads": 3, "image_size": 40, "patch_size": 2}


def save_tiny_vision(folder):
    """An image has up to three by three tiles and the whole. The tower's products need several parts each way."""
    tokenizer = byte_level_tokenizer()
    marks = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer.add_tokens(["<global-img>", *marks], special_tokens=True)
    cutter = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 120}, max_image_size={"longest_edge": 40})
    processor = transformers.Idefics3Processor(cutter, tokenizer, TILE_TOKENS, TEMPLATE)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "num_hidden_layers": 2, "max_position_embeddings": 900, **_TEXT, **ids},
        vision_config={"num_hidden_layers": 2, **_TOWER},
        image_token_id=processor.image_token_id,
        scale_factor=5,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def noise(seed, width=50, height=30):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def image_part(file, detail="auto"):
    file = file if isinstance(file, bytes) else saved(file)
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def user(*parts, detail="auto"):
    """A message of strings and images."""
    content = [{"type": "text", "text": it} if isinstance(it, str) else image_part(it, detail) for it in parts]
    return {"role": "user", "content": content}


class Reference:
    def __init__(self, model, dtype=torch.float32):
        self.processor = transformers.AutoProcessor.from_pretrained(model, backend="pil")
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).eval()

    def inputs(self, *parts, detail="auto"):
        content = [{"type": "text", "text": it} if isinstance(it, str) else {"type": "image"} for it in parts]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [it for it in parts if not isinstance(it, str)]
        options = {"images": [images], "do_image_splitting": detail != "low"} if images else {}
        return self.processor(text=text, return_tensors="pt", **options)

    @torch.no_grad()
    def greedy(self, inputs, count, **options):
        """The new tokens, and their log-probabilities."""
        out = self.model.generate(
            **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
        )
        ids = out.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return ids, [logits[0].log_softmax(-1)[id].item() for logits, id in zip(out.logits, ids, strict=True)]


def assert_answers_as(reference, server, *parts, detail="auto", count=8, tolerance=1e-4):
    """The same prompt, greedy tokens and log-probabilities. Returns the text."""
    inputs, message = reference.inputs(*parts, detail=detail), user(*parts, detail=detail)
    assert server.ok("POST", "/tokenize", {"messages": [message]}).json["tokens"] == inputs["input_ids"][0].tolist()
    ids, logprobs = reference.greedy(inputs, count)
    choice = server.chat(message, max_tokens=count, temperature=0, logprobs=True)["choices"][0]
    assert choice["message"]["content"] == reference.processor.decode(ids, skip_special_tokens=True)
    ours = [token["logprob"] for token in choice["logprobs"]["content"]]
    torch.testing.assert_close(ours, logprobs, atol=tolerance, rtol=0)
    return choice["message"]["content"]
