"""Build a config's model with transformers, on the meta device, and trace a step of it on text."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import initialization
from transformers.models.auto import modeling_auto

from harness.errors import OpError, first_line, suggest
from harness.graph.capture.request import Request, plain_config
from harness.graph.capture.seams import seams
from harness.graph.capture.tracer import Tracer
from harness.graph.exporting import quiet
from harness.graph.graph import Graph, Input
from harness.ops.call import TensorType
from harness.ops.registry import builtin
from harness.spec.code import describe
from harness.spec.fields import whole
from harness.spec.keys import spelled

_HEADS = (
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "IMAGE_CLASSIFICATION",
)
_SIZES = {  # the keys of a config that each of a spec's sizes may stand for
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "moe_intermediate_size intermediate_size ffn_dim",
    "vocab": "vocab_size",
    "experts": "n_routed_experts num_experts num_local_experts",
    "top_k": "num_experts_per_tok",
    "tied_embeddings": "tie_word_embeddings",
    "max_positions": "max_position_embeddings",
    "qk_norm": "use_qk_norm qk_norm",
}
_USUAL_SEQ = 2048
_AS_MODULE = "Bring the model with `module`, where you choose its inputs and can change its code."


class NeedsTrust(OpError):
    """The config's model is code of its own."""


def traced(request: Request, batch: int) -> Graph:
    """The flat graph of a forward pass and its loss. Raises `OpError` if there is none."""
    with quiet():
        model = build(request)
        text, tracer = model.config.get_text_config(), Tracer(model, builtin(), batch)
        positions = getattr(text, "max_position_embeddings", None)
        positions = positions if isinstance(positions, int) and positions > 0 else None
        seq = request.seq or min(_USUAL_SEQ, positions or _USUAL_SEQ)
        data = list(_inputs(model, batch, seq, request.dtype))
        try:
            with seams(tracer, request.doc_len, request.fused_attention):
                graph = tracer.trace(data, lambda tensors: _loss(tracer, model, data, tensors))
        except OpError as error:
            raise OpError(f"{type(model).__name__}: {error.cause}", _AS_MODULE) from None
        except Exception as error:
            cause = (
                f"{type(model).__name__} fails on a trial batch, {data[0].type}: {describe(error)}."
            )
            raise OpError(cause, f"Check the config's sizes and train.seq. {_AS_MODULE}") from None
    notes = list(_notes(model.config, seq, positions))
    is_text = data[0].name == "input_ids"
    sizes = {"any_batch": True}
    graph = replace(
        graph,
        assumed=dict(_assumed(request, model.config)),
        seq=seq if is_text else 1,
        sizes=sizes,
        warnings=(*graph.warnings, *notes),
    )
    return _with_idle_weights_frozen(graph)


def build(request: Request) -> Any:
    """The model in training mode, with no memory behind its weights."""
    config_class, model_class = _classes(request)
    try:
        config = _config(config_class, request)
        model_class = model_class or _head_for(config)
        if model_class.config_class is type(config.get_text_config()):
            config = config.get_text_config()
        fused = request.fused_attention and getattr(model_class, "_supports_sdpa", False)
        with torch.device("meta"), initialization.no_init_weights():
            settings = {} if fused else {"attn_implementation": "eager"}
            model = model_class._from_config(config, dtype=request.dtype, **settings)
        model.tie_weights()
        return model.to("meta").train()
    except OpError:
        raise
    except Exception as error:
        why = f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"
        cause = f"transformers {transformers.__version__} cannot build it: {why}."
        raise OpError(cause, "Correct the config, or install the version that saved it.") from None


def _classes(request: Request) -> tuple[Any, Any]:
    """The config's class and, if `architectures` names one that can be had, the model's."""
    values = request.values
    names = values.get("architectures") or []
    named = (getattr(transformers, name, None) for name in names if isinstance(name, str))
    models = (
        cls
        for cls in named
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
    )
    model_class, model_type = next(models, None), values.get("model_type")
    model_type = spelled(model_type, transformers.CONFIG_MAPPING.keys())
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type], model_class
    if model_class:
        return model_class.config_class, model_class
    if not isinstance(auto_map := values.get("auto_map"), dict):
        cause = (
            f"transformers {transformers.__version__} has no model_type {str(model_type)[:60]!r}."
        )
        remedy = suggest(str(model_type), transformers.CONFIG_MAPPING.keys())
        raise OpError(cause, f"{remedy} Or upgrade transformers.")
    if not request.code_from:
        remedy = "If you trust where it came from, pass --trust-code."
        raise NeedsTrust(
            "the model brings code of its own (auto_map), and loading it runs that.", remedy
        )
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        model_name = auto_map.get("AutoModelForCausalLM") or auto_map["AutoModel"]
        names = auto_map["AutoConfig"], model_name
        config_class, model_class = (
            get_class_from_dynamic_module(n, request.code_from) for n in names
        )
        return config_class, model_class
    except Exception as error:
        remedy = (
            "Put the files that auto_map names beside the config, and install what they import."
        )
        raise OpError(f"cannot load its code: {first_line(error)}", remedy) from None


def _head_for(config: Any) -> Any:
    for head in _HEADS[1::-1] + _HEADS[2:] if config.get_text_config() is not config else _HEADS:
        if type(config) in (mapping := getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING")):
            return mapping[type(config)]
    remedy = f"Name its class in `architectures`. Or: {_AS_MODULE}"
    raise OpError(
        f"transformers has no language model or classifier for {config.model_type!r}.", remedy
    )


def _config(config_class: Any, request: Request) -> Any:
    # Recent configs write infinity as an object, which older versions of transformers do not know.
    decode = getattr(config_class, "_decode_special_floats", copy.deepcopy)
    values = plain_config(decode(request.values))
    values.pop("model_type", None)
    for key, field in getattr(config_class, "__dataclass_fields__", {}).items():
        if isinstance(values.get(key), float) and "float" not in str(field.type):
            values[key] = whole(values[key])  # as in 32.0
    config = config_class.from_dict(copy.deepcopy(values))
    if request.sizes:
        text = config.get_text_config()
        inner = next((key for key, value in vars(config).items() if value is text), None)
        _override(values.setdefault(inner, {}) if inner else values, text, request.sizes)
        if inner and "tied_embeddings" in request.sizes:
            values["tie_word_embeddings"] = request.sizes["tied_embeddings"]
        config = config_class.from_dict(values)
    for part in (config, config.get_text_config()):
        for key in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):
            if getattr(part, key, 0):  # the estimate is of a step that runs every layer
                setattr(part, key, 0.0)
    return config


def _override(values: dict[str, Any], config: Any, sizes: dict[str, Any]) -> None:
    """Write a spec's sizes into a config's values. A list with an entry for each layer repeats."""
    for size, value in sizes.items():
        if size == "dropout":
            keys = [
                key
                for key in vars(config)
                if key.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate"))
            ]
        else:
            keys = [key for key in _SIZES.get(size, "").split() if hasattr(config, key)][:1]
        if not keys:
            raise OpError(
                f"its config has no key for model.{size}.", "Remove that size from the spec."
            )
        for key in keys:
            usual = config.attribute_map.get(key, key)
            for alias in [name for name in values if config.attribute_map.get(name) == usual]:
                del values[alias]
            values[usual] = value
        if size == "layers":
            for key, listed in vars(config).items():
                is_per_layer = isinstance(listed, list) and len(listed) == config.num_hidden_layers
                if is_per_layer and ("layer" in key or "block" in key):
                    values[key] = list(islice(cycle(listed), value))


def _inputs(model: Any, batch: int, seq: int, dtype: torch.dtype) -> Iterator[Input]:
    config, tokens = model.config, TensorType((batch, seq), torch.int64)
    side = getattr(config, "image_size", None)
    if model.main_input_name == "pixel_values" and isinstance(side, int):
        shape = batch, getattr(config, "num_channels", 3), side, side
        yield Input("pixel_values", TensorType(shape, dtype), "data")
    elif model.main_input_name != "input_ids" and not hasattr(config, "vocab_size"):
        raise OpError(
            f"{type(model).__name__} takes {model.main_input_name}, not text.", _AS_MODULE
        )
    else:
        yield Input("input_ids", tokens, "data")
        if (
            getattr(config, "is_encoder_decoder", False)
            and "ForCausalLM" not in type(model).__name__
        ):
            yield Input("decoder_input_ids", tokens, "data")


def _loss(tracer: Tracer, model: Any, data: list[Input], tensors: list[Tensor]) -> Tensor:
    """The cross-entropy in fp32, with labels that the loader has shifted; or else the output."""
    given: dict[str, Any] = {
        tensor.name: value for tensor, value in zip(data, tensors, strict=True)
    }
    result = model(
        **given, **({"use_cache": False} if "input_ids" in given else {}), return_dict=True
    )
    if (logits := result.get("logits")) is None:
        return next(iter(result.values()))
    labels = tracer.data(Input("labels", TensorType(tuple(logits.shape[:-1]), torch.int64), "data"))
    return F.cross_entropy(logits.float().view(-1, logits.shape[-1]), labels.view(-1))


def _assumed(request: Request, config: Any) -> Iterator[tuple[str, object]]:
    """The main sizes that the config leaves to transformers' defaults."""
    text = config.get_text_config()
    inner = (value for value in request.values.values() if isinstance(value, dict))
    given = {
        text.attribute_map.get(key, key) for values in (request.values, *inner) for key in values
    }
    for size in ("layers", "hidden", "heads", "vocab"):
        key = text.attribute_map.get(_SIZES[size], _SIZES[size])
        if key not in given and size not in request.sizes and key in vars(text):
            yield f"model.{size}", getattr(text, key)


def _notes(config: Any, seq: int, positions: int | None) -> Iterator[str]:
    text = config.get_text_config()
    if positions and seq > positions:
        yield (
            f"seq = {seq:,} is beyond the model's {positions:,} positions "
            "(max_position_embeddings). It is planned as given; training on it needs the "
            "positions extended."
        )
    if getattr(text, "output_router_logits", False):
        yield "output_router_logits adds a load-balancing loss, which is left out of the estimate."


def _with_idle_weights_frozen(graph: Graph) -> Graph:
    """Hold the weights that text never reaches, such as a vision tower's, as frozen tensors."""
    idle = [weight for weight in graph.parameters if weight.name not in graph.readers]
    running = {
        name
        for weight in graph.parameters
        if weight.name in graph.readers
        for name in _parents(weight.name)
    }
    counts: Counter[tuple[str, torch.dtype]] = Counter()
    for weight in idle:
        module = next(name for name in _parents(weight.name) if name not in running)
        is_in_layer = any(word.isdecimal() for word in module.split("."))
        counts["unused" if is_in_layer else module, weight.type.dtype] += weight.type.numel
    held = [
        Input(f"{module}.frozen#{number}", TensorType((count,), dtype), "parameter")
        for number, ((module, dtype), count) in enumerate(counts.items(), 1)
    ]
    replaced = set(idle)
    inputs = (*(tensor for tensor in graph.inputs if tensor not in replaced), *held)
    names = (
        ", ".join(dict.fromkeys(module for module, _ in counts if module != "unused"))
        or "some layers"
    )
    note = (
        f"Only the text model is trained. The {counts.total():,} parameters that text never "
        f"reaches, in {names}, are held frozen and counted in params."
    )
    return replace(
        graph,
        inputs=inputs,
        types={**graph.types, **{tensor.name: tensor.type for tensor in held}},
        warnings=(*graph.warnings, note) if held else graph.warnings,
    )


def _parents(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[: count + 1]) for count in range(len(words))]
