"""The classes through which transformers' loader hands its quantised layers to a `Filling`."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import torch

from .filling import Filling

_METHOD = __package__  # differs between two versions in one process
# A claimed key is renamed to this, and to the job that it starts, if any.
_MARK = "<gemm-kernels>"


@functools.cache
def _steps() -> tuple[type, type]:
    loading: Any = sys.modules["transformers.core_model_loading"]

    class Claim(loading.WeightRenaming):  # type: ignore[misc]
        """Comes first, so that no other step takes a claimed key."""

        def __init__(self, filling: Filling) -> None:
            super().__init__(_MARK, _MARK)
            self.claims = filling.claims
            self.numbers = {start: number for number, start in enumerate(filling.jobs)}

        def rename_source_key(self, key: str) -> tuple[str, None]:
            if key not in self.claims:
                return key, None
            return f"{_MARK}{self.numbers.get(self.claims[key] or '', '')}", None

    class Fill(loading.WeightConverter):  # type: ignore[misc]
        """It fetches a module's tensors itself, since the loader would cast and shard them."""

        def __init__(self, filling: Filling) -> None:
            super().__init__(_MARK, _MARK, [loading.Concatenate()])
            self.filling, self.starts = filling, list(filling.jobs)

        def __deepcopy__(self, memo: Any) -> Any:
            return self

        def rename_source_key(self, key: str) -> tuple[str, str | None]:
            number = key.partition(_MARK)[2]
            return (self.starts[int(number)], _MARK) if number else (key, None)

        def add_tensor(self, start: str, *_: Any) -> None:
            self.filling.read_ahead(start)

        def convert(self, start: str, *_: Any, loading_info: Any, **__: Any) -> Any:
            loading_info.unexpected_keys -= {k for k in loading_info.unexpected_keys if _MARK in k}
            is_usual = torch.get_default_device().type == "cpu"  # the context slows every call
            with contextlib.nullcontext() if is_usual else torch.device("cpu"):
                return self.filling.fill(start)

    return Claim, Fill


@functools.cache
def settings_class() -> type:
    """An instance goes to transformers as `quantization_config`."""
    quantizers: Any = sys.modules["transformers"].quantizers  # type: ignore[attr-defined]
    mixin: Any = sys.modules["transformers.utils.quantization_config"].QuantizationConfigMixin

    class Settings(mixin):  # type: ignore[misc]
        def __init__(self, filling: Filling) -> None:
            self.quant_method, self.filling = _METHOD, filling

        def __deepcopy__(self, memo: Any) -> Any:
            return self

        def to_dict(self) -> dict[str, Any]:
            return {"quant_method": _METHOD}

    class Quantizer(quantizers.HfQuantizer):  # type: ignore[misc]
        """To transformers it quantises while loading, so no tensor is read until asked for."""

        is_trainable = True

        def is_serializable(self, *_: Any) -> bool:
            return True

        def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
            self.quantization_config.filling.device_map = device_map

        def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
            self.quantization_config.filling.open(model, options["checkpoint_files"])

        def update_weight_conversions(self, steps: list[Any], *_: Any) -> list[Any]:
            filling = self.quantization_config.filling
            if not hasattr(filling, "places"):  # loading an adapter asks again
                filling.prepare(steps)
                return [*(kind(filling) for kind in _steps()), *steps]
            return steps

        def param_element_size(self, model: Any, name: str, parameter: Any) -> float:
            sizes = self.quantization_config.filling.element_sizes
            return float(sizes.get(name, parameter.element_size()))

    quantizers.register_quantizer(_METHOD)(Quantizer)
    return Settings
