"""Finds the tensors that make up a quantised matrix in Hugging Face weight files, and reads them as `Quantized`."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_inference.checkpoints.huggingface.files import DTYPES, READABLE, Entry
from nemo_inference.checkpoints.huggingface.schemes import Form, Scheme
from nemo_inference.errors import StartupError
from nemo_inference.storage.quantized import BITS, Quantized, unpack_nibbles

log = logging.getLogger(__name__)

_CODE_DTYPES = {"fp8": "F8_E4M3", "fp4": "U8", "int4": "I8", "int8": "I8"}  # unless they are packed in an I32
_EXPONENTS = "U8", "F8_E8M0"  # such a scale is 2 ** (its byte - 127)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of a word's eight rows, among its nibbles
# The endings of what rounds activations or the KV cache.
_UNUSED = (
    *(f".{what}_{part}" for what in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")),
    *(".input_global_scale", "activation_scale", ".kv_scale", ".prob_scale", ".k_bias", ".v_bias"),
)


class _Array(NamedTuple):
    """How a stored tensor holds a two-dimensional array whose first axis is the matrix's outputs."""

    entry: Entry
    expert: int | None = None  # its place in a stack
    transposed: bool = False
    bits: int = 0  # if not 0, its elements are words that each hold several values of this width
    packs_rows: bool = False  # those values are neighbouring rows' instead of neighbouring columns'
    is_awq: bool = False  # and they lie in `_AWQ_PLACES`
    added: int = 0  # to each word, before it is unpacked

    @property
    def _per_element(self) -> tuple[int, int]:
        count = (32 if self.entry.dtype == "I32" else 8) // self.bits if self.bits else 1
        return (count, 1) if self.packs_rows else (1, count)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.entry.shape[self.expert is not None :]

    def holds(self, rows: int, columns: int) -> bool:
        """Axes of length 1 may be added or left out, and MXFP4 gives each group of codes an axis."""
        wanted = tuple(-(-size // count) for size, count in zip((rows, columns), self._per_element, strict=True))
        wanted, shape = wanted[::-1] if self.transposed else wanted, self._shape
        if self.bits and len(shape) == 3:
            shape = shape[0], shape[1] * shape[2]
        return shape == wanted if len(shape) == 2 else _squeezed(shape) == _squeezed(wanted)

    def read(self, rows: range, columns: range, width: int) -> Tensor:
        """Packed values come as unsigned bytes. `width` is the whole array's."""
        spans = zip((rows, columns), self._per_element, strict=True)
        index = [slice(span.start // count, -(-span.stop // count)) for span, count in spans]
        stack = () if self.expert is None else (slice(self.expert, self.expert + 1),)
        if len(self._shape) == 2:
            part = self.entry.read(*stack, *(index[::-1] if self.transposed else index))
            part = part.flatten(0, -2).t() if self.transposed else part.flatten(0, -2)
        elif self.bits:
            part = self.entry.read(*stack, index[0]).flatten(-2).flatten(0, -2)[:, index[1]]
        else:
            whole = self.entry.read(*stack)
            part = (whole.reshape(width, -1).t() if self.transposed else whole.reshape(-1, width))[index[0], index[1]]
        if self.bits:
            part = self._unpacked(part.t()).t() if self.packs_rows else self._unpacked(part)
        row, column = (span.start % count for span, count in zip((rows, columns), self._per_element, strict=True))
        return part[row : row + len(rows), column : column + len(columns)]

    def _unpacked(self, words: Tensor) -> Tensor:
        words = (words + self.added if self.added else words).clone(memory_format=torch.contiguous_format)
        values = (unpack_nibbles(words) if self.bits == 4 else words).view(torch.uint8)
        return values.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) if self.is_awq else values


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight is (its code - its zero point) * its scale, times `multiplier` or divided by `divisor`."""

    form: Form
    shape: tuple[int, int]
    codes: _Array
    scales: _Array
    zeros: _Array | None = None
    multiplier: _Array | None = None
    divisor: _Array | None = None
    group_index: _Array | None = None  # each input's group, if they were quantised in order of their activations

    @property
    def entries(self) -> list[Entry]:
        return [array.entry for array, _ in self._arrays()]

    def misfit(self) -> Entry | None:
        """The first of its tensors that does not have the form."""
        kind, codes = self.form.kind, self.codes.entry
        if codes.dtype != ("I32" if self.codes.bits and kind.startswith("int") else _CODE_DTYPES[kind]):
            return codes
        if self.scales.entry.dtype not in (*DTYPES, "F8_E4M3", *_EXPONENTS):
            return self.scales.entry
        misfits = (it for it, shape in self._arrays() if it.entry.dtype not in READABLE or not it.holds(*shape))
        return next((array.entry for array in misfits), None)

    def read(self, rows: range, columns: slice) -> Quantized:
        inputs, (height, size), groups = self.shape[1], self._block, self._grid[1]
        start, stop, _ = columns.indices(inputs)
        order = self._order()
        first, last = (0, inputs) if order is not None else (start - start % size if groups > 1 else start, stop)
        codes = self._signed(self.codes, self.codes.read(range(rows[0], rows[-1] + 1), range(first, last), inputs))
        codes = codes[:: rows.step] if order is None else codes[:: rows.step, order]
        if self.form.kind == "fp8" and (codes & 127).max() == 127:
            raise _damaged(self.codes, "holds NaN")
        blocks = range(rows[0] // height, rows[-1] // height + 1), range(first // size, -(-last // size))
        of_row = torch.arange(rows.start, rows.stop, rows.step) // height - blocks[0].start
        scales, offsets = self._scales(*blocks), None
        if self.zeros:
            zeros = self.zeros.read(*blocks, groups)
            zeros = (self._signed(self.zeros, zeros) if self.zeros.bits else zeros).float()
            offsets = (-zeros * scales)[of_row] if not self.form.symmetric or zeros.any() else None
        part = Quantized(self.form.kind, codes, scales[of_row], min(size, last - first), offsets, order)
        return part.columns(slice(start - first, stop - first))

    @property
    def _block(self) -> tuple[int, int]:
        return self.form.rows or self.shape[0], min(self.form.columns or self.shape[1], self.shape[1])

    @property
    def _grid(self) -> tuple[int, int]:
        return -(-self.shape[0] // self._block[0]), -(-self.shape[1] // self._block[1])

    def _arrays(self) -> list[tuple[_Array, tuple[int, int]]]:
        shapes = self.shape, self._grid, self._grid, (1, 1), (1, 1), (1, self.shape[1])
        arrays = self.codes, self.scales, self.zeros, self.multiplier, self.divisor, self.group_index
        return [(array, shape) for array, shape in zip(arrays, shapes, strict=True) if array]

    def _signed(self, array: _Array, values: Tensor) -> Tensor:
        """Packed integers are stored with half their range added."""
        if array.bits and self.form.kind.startswith("int"):
            values = values - (1 << array.bits - 1)
        elif self.form.kind == "int4" and not -8 <= values.min() <= values.max() <= 7:
            raise _damaged(array, "holds values of more than 4 bits")
        return values.view(torch.int8)

    def _scales(self, rows: range, groups: range) -> Tensor:
        scales = self.scales.read(rows, groups, self._grid[1])
        is_exponent = self.scales.entry.dtype in _EXPONENTS
        scales = scales.view(torch.float8_e8m0fnu).float() if is_exponent else scales.float()
        if self.multiplier:
            scales = scales * self.multiplier.read(range(1), range(1), 1).float()
        if self.divisor:
            scales = scales / self.divisor.read(range(1), range(1), 1).float()
        if not scales.isfinite().all():
            raise _damaged(self.scales, "gives a scale that is not finite")
        return scales

    def _order(self) -> Tensor | None:
        """The inputs, group by group, unless they already lie so."""
        if not self.group_index:
            return None
        inputs = self.shape[1]
        groups = self.group_index.read(range(1), range(inputs), inputs)[0].long()
        in_order = torch.arange(inputs) // self._block[1]
        if torch.equal(groups, in_order) or (groups == -1).all():  # compressed-tensors' mark for no order
            return None
        groups, order = groups.sort(stable=True)
        if not torch.equal(groups, in_order):
            raise _damaged(self.group_index, f"does not put {self._block[1]} inputs in each group")
        return order.int()


def find_codes(stored: Mapping[str, Entry], name: str) -> Entry | None:
    """The tensor that holds a matrix's codes, if it is stored quantised."""
    names = name + "_packed", name + "_blocks", name.removesuffix("weight") + "qweight"
    if (entry := stored.get(name)) and entry.dtype in _CODE_DTYPES.values():
        return entry
    return next((stored[it] for it in names if it in stored), None)


class Wanted(NamedTuple):
    """A matrix, as it would be stored if it were not quantised."""

    name: str
    shape: tuple[int, int]  # [outputs, inputs]
    transposed: bool
    expert: int | None = None  # its place in a stack
    stack: int = 0  # of so many


def find_quantized(stored: Mapping[str, Entry], scheme: Scheme, codes: Entry, wanted: Wanted) -> QuantizedMatrix:
    if not scheme.forms:
        raise StartupError(f"{codes.name} is stored as {codes.dtype}, but config.json has no quantization_config")
    finder = _Finder(stored, scheme, codes, wanted)
    matrices = list(map(finder.awq_or_gptq if codes.name.endswith("qweight") else finder.other, scheme.forms))
    matrix = next((it for it in matrices if not it.misfit()), matrices[0])
    unstacked = (entry for entry in matrix.entries if wanted.stack and entry.shape[:1] != (wanted.stack,))
    if misfit := matrix.misfit() or next(unstacked, None):
        what = f"{wanted.stack} matrices" if wanted.stack else "a matrix"
        raise StartupError(
            f"{misfit.name} is {misfit.dtype} of shape {list(misfit.shape)}, which does not fit "
            f"{what} of {wanted.shape[0]} x {wanted.shape[1]} in {scheme.name}"
        )
    return matrix


class _Finder(NamedTuple):
    """Looks for the tensors beside a matrix's codes."""

    stored: Mapping[str, Entry]
    scheme: Scheme
    codes: Entry
    wanted: Wanted

    def awq_or_gptq(self, form: Form) -> QuantizedMatrix:
        if self.scheme.method not in ("AWQ", "GPTQ"):
            raise StartupError(f"{self.codes.name} belongs to AWQ or GPTQ, and config.json says {self.scheme.name}")
        module, bits, is_awq = self.wanted.name.removesuffix("weight"), BITS[form.kind], self.scheme.method == "AWQ"
        added = sum(1 << shift for shift in range(0, 32, bits)) * self.scheme.zeros_minus_one
        return QuantizedMatrix(
            form,
            self.wanted.shape,
            _Array(self.codes, self.wanted.expert, True, bits, is_awq, is_awq),
            self._required(module + "scales")._replace(transposed=True),
            _Array(self._required(module + "qzeros").entry, self.wanted.expert, True, bits, True, is_awq, added),
            group_index=self._optional(module + "g_idx"),
        )

    def other(self, form: Form) -> QuantizedMatrix:
        (name, shape, transposed, expert, _), bits, method = self.wanted, BITS[form.kind], self.scheme.method
        transposed &= not self.codes.name.endswith("_blocks")  # MXFP4's rows are outputs, whatever the plain ones are
        zeros = self._optional(name + "_zero_point", needed=not any(it.symmetric for it in self.scheme.forms))
        if zeros:
            zeros = zeros._replace(transposed=transposed, bits=bits * (zeros.entry.dtype == "I32"), packs_rows=True)
        is_nvfp4 = name + "_scale" in self.stored and self.stored[name + "_scale"].dtype == "F8_E4M3"
        return QuantizedMatrix(
            form,
            shape,
            _Array(self.codes, expert, transposed, bits * (self.codes.dtype in ("I32", "U8"))),
            self._required(name + "_scale", name + "_scale_inv", name + "_scales")._replace(transposed=transposed),
            zeros,
            self._optional(name + "_scale_2", needed=is_nvfp4 and method == "Model Optimizer"),
            self._optional(name + "_global_scale", needed=is_nvfp4 and method == "compressed-tensors"),
            self._optional(name + "_g_idx"),
        )

    def _optional(self, name: str, needed: bool = False) -> _Array | None:
        return self._required(name) if needed or name in self.stored else None

    def _required(self, *names: str) -> _Array:
        if name := next((name for name in names if name in self.stored), None):
            return _Array(self.stored[name], self.wanted.expert)
        raise StartupError(f"the weights lack {' or '.join(names)}, which {self.codes.name} needs")


def without_extras(unused: Iterable[Entry], scheme: Scheme) -> list[Entry]:
    """Leaves out what quantisers save beside the weights. AutoGPTQ gives every linear layer a bias, of zeros."""
    if not scheme.method:
        return list(unused)
    unused = [entry for entry in unused if not entry.name.endswith(".weight_shape")]
    if scales := sorted({entry.name.rsplit(".", 1)[-1] for entry in unused if entry.name.endswith(_UNUSED)}):
        log.info("the stored scales for activations or the KV cache are not used: %s", ", ".join(scales))
    others = (entry for entry in unused if not entry.name.endswith(_UNUSED))
    return [it for it in others if not (scheme.method == "GPTQ" and _is_zero_bias(it))]


def _is_zero_bias(entry: Entry) -> bool:
    return entry.name.endswith(".bias") and entry.dtype in DTYPES and not entry.read().any()


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _damaged(array: _Array, problem: str) -> StartupError:
    return StartupError(f"{array.entry.file} is damaged: {array.entry.name} {problem}")
