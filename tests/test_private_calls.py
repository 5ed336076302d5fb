"""Every private or undocumented name of PyTorch and Transformers that the source uses, each with a check.

To add one, add a line to `ENTRIES`. A dotted name is imported and given to its check. A bare name is an attribute of
some object, and its check is given a tiny Llama. A check returns true, or the upgrade that broke it fails here.
"""

import ast
import inspect
import pkgutil
import re
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from shardtune.parallel.gather import GatherByBroadcasts
from tests.support.models import byte_tokenizer

SOURCE = Path(__file__).parents[1] / "src/shardtune"
# The modules of Transformers that its documentation covers. PyTorch marks its own private ones with an underscore.
DOCUMENTED = {"modeling_layers", "modeling_outputs", "optimization", "pytorch_utils", "utils", "utils.logging"}
# Attributes with an underscore that belong to Python or to another library.
OF_OTHER_LIBRARIES = {"_asdict", "_fields", "_make", "_replace", "_exit", "_current_frames", "_fingerprint", "_cells"}


def takes(*parameters):
    """Return a check that a callable's parameters start with these."""
    return lambda function: tuple(inspect.signature(function).parameters)[: len(parameters)] == parameters


def accepts(*keywords):
    return lambda function: set(keywords) <= inspect.signature(function).parameters.keys()


def operator_takes(name, *parameters):
    """Return a check that a built-in function exists, and that its ATen operator's parameters start with these."""

    def check(function):
        schema = pkgutil.resolve_name(f"torch:ops.aten.{name}")._schema
        return callable(function) and tuple(one.name for one in schema.arguments)[: len(parameters)] == parameters

    return check


def is_in_source_of(location, text):
    """Return a check that the library's own code still uses the name, for those that only some objects have."""
    return lambda _: text in inspect.getsource(pkgutil.resolve_name(location))


def returns_bool(function):
    return isinstance(function(), bool)


def turns_autocast_off(guard):
    with torch.autocast("cpu"), guard():
        return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32


def multiplies_by_transpose(linear):
    left, right = torch.rand(2, 3), torch.rand(4, 3)
    return torch.allclose(linear(left, right, None, "none", [], ""), left @ right.T)


def is_met_by_our_gather(interface):
    def parameters(kind, method):
        return list(inspect.signature(getattr(kind, method)).parameters)

    methods = interface.__abstractmethods__
    return methods and all(parameters(interface, name) == parameters(GatherByBroadcasts, name) for name in methods)


def lists_hook(registry, register):
    layer = torch.nn.Linear(1, 1)
    getattr(layer, register)(print)
    return len(getattr(layer, registry)) == 1


ENTRIES = {
    "torch._C._DisableAutocast": turns_autocast_off,
    "torch._C._accelerator_setAllocatorSettings": callable,
    "torch._C._autograd._get_current_graph_task_keep_graph": returns_bool,
    "torch._C._host_emptyCache": callable,
    "torch._dynamo.config.disable": lambda value: isinstance(value, bool),
    "torch._dynamo.config.recompile_limit": lambda value: isinstance(value, int),
    "torch._dynamo.lookup_backend": lambda look_up: callable(look_up("inductor")),
    "torch._dynamo.maybe_mark_dynamic": takes("t", "index"),
    "torch._foreach_mul_": operator_takes("_foreach_mul_.Scalar", "self", "scalar"),
    "torch._foreach_norm": lambda norms: norms([torch.tensor([3.0, 4.0])])[0] == 5,
    "torch._int_mm": operator_takes("_int_mm.default", "self", "mat2"),
    "torch._scaled_mm": operator_takes("_scaled_mm.default", "self", "mat2", "scale_a", "scale_b"),
    "torch._subclasses.fake_tensor.is_fake": lambda is_fake: is_fake(torch.ones(1)) is False,
    "torch.autograd.graph._engine_run_backward": takes("t_outputs"),
    "torch.cpu._is_amx_tile_supported": returns_bool,
    "torch.cpu._is_avx512_bf16_supported": returns_bool,
    "torch.cpu._is_vnni_supported": returns_bool,
    "torch.distributed.distributed_c10d._get_default_store": callable,
    "torch.distributed.fsdp._fully_shard._fsdp_api.AllGather": is_met_by_our_gather,
    "torch.multiprocessing._prctl_pr_set_pdeathsig": callable,
    "torch.ops.aten._to_copy.default": callable,
    "torch.ops.mkldnn._linear_pointwise": multiplies_by_transpose,
    "torch.utils._python_dispatch.TorchDispatchMode": lambda mode: hasattr(mode, "__torch_dispatch__"),
    "torch.utils._python_dispatch.is_in_torch_dispatch_mode": returns_bool,
    "torch.utils._pytree.tree_leaves": lambda leaves: leaves({"a": (1, [2])}) == [1, 2],
    "torch.utils._pytree.tree_map_only": lambda map_only: map_only(int, str, [1, 2.0]) == ["1", 2.0],
    "transformers.conversion_mapping.get_model_conversion_mapping": takes("model"),
    "transformers.convert_slow_tokenizer.SentencePieceExtractor": lambda kind: takes("self", "model_type")(
        kind.extract
    ),
    "transformers.convert_slow_tokenizer.SpmConverter": lambda kind: takes("proto", "vocab", "merges")(
        kind.build_tokenizer_from_spm_proto
    ),
    "transformers.convert_slow_tokenizer.TikTokenConverter": accepts("pattern", "extra_special_tokens"),
    "transformers.convert_slow_tokenizer.import_protobuf": lambda load: not load().ModelProto().pieces,
    "transformers.core_model_loading.WeightConverter": takes("source_patterns", "target_patterns", "operations"),
    "transformers.core_model_loading.WeightRenaming": lambda kind: kind("a", "b").was_used() is False,
    "transformers.core_model_loading.dot_natural_key": lambda key: key("layers.2") < key("layers.10"),
    "transformers.core_model_loading.rename_source_key": lambda rename: rename("a.b", [], []) == ("a.b", None),
    "transformers.core_model_loading.revert_weight_conversion": takes("model", "state_dict"),
    "transformers.dynamic_module_utils.get_class_from_dynamic_module": accepts("class_reference", "revision"),
    "transformers.integrations.mistral.convert_tekken_tokenizer": takes("tokenizer_file"),
    "transformers.initialization.no_init_weights": lambda manager: hasattr(manager(), "__enter__"),
    "transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": lambda names: "llama" in names,
    "transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX": lambda pattern: r"\p{L}" in pattern,
    "transformers.utils.chat_template_utils._compile_jinja_template": lambda make: make("").environment.sandboxed,
    "_apply": lambda llama: takes("fn")(llama._apply),
    "_apply_gate": is_in_source_of("transformers.integrations.moe", "._apply_gate("),
    # No experts of the oldest supported release have such a norm.
    "_apply_post_expert_norm": lambda llama: (
        version("transformers").startswith("5.17.")
        or is_in_source_of("transformers.integrations.moe", "._apply_post_expert_norm(")(llama)
    ),
    "_attn_implementation": lambda llama: llama.config._attn_implementation == "sdpa",
    "_backward_hooks": lambda _: lists_hook("_backward_hooks", "register_full_backward_hook"),
    "_backward_pre_hooks": lambda _: lists_hook("_backward_pre_hooks", "register_full_backward_pre_hook"),
    "_buffers": lambda llama: "inv_freq" in llama.model.rotary_emb._buffers,
    "_checkpoint_offset": is_in_source_of("torch.serialization", "._checkpoint_offset = "),
    "_disable_dynamo": lambda _: torch._disable_dynamo(lambda: 1)() == 1,
    "_extra_special_tokens": lambda _: isinstance(byte_tokenizer()._extra_special_tokens, list),
    "_forward_hooks": lambda _: lists_hook("_forward_hooks", "register_forward_hook"),
    "_forward_pre_hooks": lambda _: lists_hook("_forward_pre_hooks", "register_forward_pre_hook"),
    "_from_config": lambda llama: takes("config")(llama._from_config),
    "_init_weights": lambda llama: takes("module")(llama._init_weights),
    "_keep_in_fp32_modules": lambda llama: hasattr(llama, "_keep_in_fp32_modules"),
    "_keep_in_fp32_modules_strict": lambda llama: hasattr(llama, "_keep_in_fp32_modules_strict"),
    "_keys_to_ignore_on_load_unexpected": lambda llama: hasattr(llama, "_keys_to_ignore_on_load_unexpected"),
    "_local_tensor": is_in_source_of("torch.distributed.tensor:DTensor.to_local", "self._local_tensor"),
    "_model_mapping": lambda _: LlamaConfig in AutoModelForCausalLM._model_mapping,
    "_modules": lambda llama: llama._modules["lm_head"] is llama.lm_head,
    "_no_split_modules": lambda llama: "LlamaDecoderLayer" in llama._no_split_modules,
    "_non_persistent_buffers_set": lambda llama: "inv_freq" in llama.model.rotary_emb._non_persistent_buffers_set,
    "_parameters": lambda llama: llama.lm_head._parameters["weight"] is llama.lm_head.weight,
    "_schema": lambda _: torch.ops.aten.add_.Tensor._schema.is_mutable,
    "_supports_sdpa": lambda llama: llama._supports_sdpa is True,
    "_weight_conversions": is_in_source_of("transformers.core_model_loading", '"_weight_conversions"'),
}
ONLY_IN_CUDA_BUILDS = {"torch._C._host_emptyCache"}


def is_private(name):
    return bool(re.fullmatch(r"_[a-zA-Z]\w*", name))


def is_private_path(dotted):
    library, *parts = dotted.split(".")
    is_undocumented = library == "transformers" and len(parts) > 1 and ".".join(parts[:-1]) not in DOCUMENTED
    return library in ("torch", "transformers") and (is_undocumented or any(map(is_private, parts)))


def imported_names(node):
    """Return what an import statement binds: each local name, with the dotted path that it stands for."""
    if isinstance(node, ast.ImportFrom):
        return {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    if isinstance(node, ast.Import):
        return {alias.asname or alias.name: alias.name for alias in node.names}
    return {}


def own_names(tree):
    """Return the functions, class variables and attributes of `self` that a file defines."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def private_uses(tree, inherited=frozenset()):
    """Yield each private name in a file, its line, and whether importing the file looks it up.

    `inherited` are the names that other files define, which `self` may have from a base class.
    """
    imports = {local: path for node in ast.walk(tree) for local, path in imported_names(node).items()}
    ignored = own_names(tree) | OF_OTHER_LIBRARIES

    def visit(node, at_import):
        children = list(ast.iter_child_nodes(node))
        names = list(filter(is_private_path, imported_names(node).values()))
        match node:
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):
                children = node.orelse
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
                names = [name] if is_private(name) and name not in ignored else []
            case ast.Attribute(attr=name) if any(is_private(getattr(part, "attr", "")) for part in ast.walk(node)):
                root, _, rest = ast.unparse(node).partition(".")
                path = f"{imports.get(root)}.{rest}"
                if re.fullmatch(r"[\w.]+", path) and is_private_path(path) and any(map(is_private, rest.split("."))):
                    names, children = [path], []
                elif is_private(name) and name not in ignored and not (root == "self" and name in inherited):
                    names = [name]
        yield from ((name, node.lineno, at_import) for name in names)
        for child in children:
            is_deferred = isinstance(node, ast.Lambda) or (isinstance(node, ast.FunctionDef) and child in node.body)
            yield from visit(child, at_import and not is_deferred)

    return visit(tree, at_import=True)


@pytest.fixture(scope="module")
def uses():
    trees = {path.relative_to(SOURCE): ast.parse(path.read_bytes()) for path in sorted(SOURCE.rglob("*.py"))}
    inherited = set().union(*map(own_names, trees.values()))
    return [
        (name, f"{path}:{line}", at_import)
        for path, tree in trees.items()
        for name, line, at_import in private_uses(tree, inherited)
    ]


@pytest.fixture(scope="module")
def tiny_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes))


def test_no_private_name_is_needed_to_import_a_module(uses):
    found = [f"{place}: {name}" for name, place, at_import in uses if at_import]
    assert not found, "Move each into the function that needs it, so a rename stops only that:\n" + "\n".join(found)


def test_every_private_name_has_an_entry(uses):
    found = [f'"{name}": CHECK,  # {place}' for name, place, _ in uses if name not in ENTRIES]
    assert not found, (
        "Use a public name, or add a line to ENTRIES in tests/test_private_calls.py. If the name is not PyTorch's or "
        "Transformers', add it to OF_OTHER_LIBRARIES, or drop its underscore if it is ours:\n" + "\n".join(found)
    )


@pytest.mark.parametrize("name", ENTRIES)
def test_a_private_name_still_works(name, tiny_llama, uses):
    if name in ONLY_IN_CUDA_BUILDS and not torch.backends.cuda.is_built():
        pytest.skip("this build of PyTorch has no CUDA")
    places = ", ".join(place for used, place, _ in uses if used == name)
    subject = pkgutil.resolve_name(name) if "." in name else tiny_llama
    assert ENTRIES[name](subject), f"{name} has changed. Adapt its uses ({places}), and then its entry."


def test_the_scan_finds_each_kind_of_use():
    source = """
import torch.distributed as dist
from transformers import AutoConfig
from transformers.core_model_loading import WeightRenaming

class Ours:
    def _own(self, model):
        from torch.utils._pytree import tree_map
        return dist._a.b(), model.config._c, getattr(model, "_d"), self._own, self._modules, model.__dict__
"""
    assert {name: at_import for name, _, at_import in private_uses(ast.parse(source))} == {
        "transformers.core_model_loading.WeightRenaming": True,
        **dict.fromkeys(["torch.utils._pytree.tree_map", "torch.distributed._a.b", "_c", "_d", "_modules"], False),
    }
