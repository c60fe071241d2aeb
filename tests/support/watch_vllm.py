"""Start a server and some engines, and write down what that alters in vLLM, PyTorch and uvicorn.

This is a script, since it has to watch from before any of them is imported.
"""

import asyncio
import gc
import importlib._bootstrap
import json
import os
import pkgutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

LIBRARIES = ("vllm", "torch", "transformers", "uvicorn", "fastapi", "starlette")
# vLLM changes these by itself as it runs, so here only a value that comes from us counts.
CHANGED_BY_VLLM = (
    "vllm.distributed.parallel_state._group",
    "vllm.envs.__getattr__",
    "vllm.ir.op.IrOp.registry[",
    "vllm.model_executor.custom_op.op_registry[",
    "vllm.reasoning.abs_reasoning_parsers.ReasoningParserManager.lazy_parsers[",
    "vllm.reasoning.abs_reasoning_parsers.ReasoningParserManager.reasoning_parsers[",
    "vllm.tool_parsers.abstract_tool_parser.ToolParserManager.lazy_parsers[",
    "vllm.tool_parsers.structural_tag_registry._VLLM_STRUCTURAL_TAG_REGISTRY[",
)
altered = set()
as_imported = {}  # For each module's name, what it held when its import ended.


def caller():
    """The name of the innermost module on the stack that is not plumbing."""
    frame = sys._getframe()
    while (name := frame.f_globals.get("__name__", "")) in ("__main__", "os", "_collections_abc"):
        if (frame := frame.f_back) is None:
            break
    return name


def is_ours(module):
    """The simulator stands in for Intel's bridge, so what it installs in PyTorch does not count."""
    return "hpu_specdec" in module and "hpu_specdec.devices.sim" not in module


def watch_environment(event, arguments):
    if event in ("os.putenv", "os.unsetenv") and is_ours(caller()):
        altered.add(f"variable {os.fsdecode(arguments[0])}")


def watched_signal(number, handler, install=signal.signal):
    if is_ours(caller()):
        altered.add(f"signal {signal.Signals(number).name}")
    return install(number, handler)


def contents(module):
    """The module's functions, classes and methods, and in vLLM the entries of its registries."""
    found, in_vllm = {}, module.__name__.startswith("vllm")
    for name, value in list(vars(module).items()):
        members = {name: value}
        is_class = issubclass(type(value), type)
        if (value if is_class else type(value)).__module__ == module.__name__:
            members |= {f"{name}.{k}": v for k, v in getattr(value, "__dict__", {}).items()}
        for path, member in members.items():
            if callable(member) or type(member) in (property, classmethod):
                found["function", path] = member
            elif in_vllm and type(member) is dict and "__" not in path:
                found |= {("entry", f"{path}[{k}]"): v for k, v in member.items() if type(k) is str}
    return found


def watched_import(spec, load=importlib._bootstrap._load_unlocked):
    module = load(spec)
    if spec.name.partition(".")[0] in LIBRARIES:
        as_imported[spec.name] = module, contents(module)
        if spec.name == "torch":  # It is an extension, which is loaded in another way.
            as_imported["torch._C"] = module._C, contents(module._C)
    return module


def home_of(value):
    """The module in which a value was defined. A lazy entry of a registry names its own."""
    for wrapper in ("__func__", "fget", "func"):
        value = getattr(value, wrapper, value)
    defined_in = getattr(value, "__globals__", {}).get("__name__")
    return str(defined_in or getattr(value, "__module__", value))


def changes():
    """In vLLM, every change. The other libraries patch each other, so there only ours count."""
    for name, (module, before) in list(as_imported.items()):
        after = contents(module)
        for key in before.keys() | after.keys():
            if before.get(key) is not after.get(key):
                kind, path = key[0], f"{name}.{key[1]}"
                strict = path.startswith("vllm.") and not path.startswith(CHANGED_BY_VLLM)
                # Importing a submodule's function into a package adds a name, and alters nothing.
                added = kind == "function" and key not in before
                if (strict and not added) or is_ours(home_of(after.get(key))):
                    yield f"{kind} {path}"


def differences(kind, before, after):
    return {f"{kind} {key}" for key in before | after if before.get(key) != after.get(key)}


def parse(arguments):
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def watched_hook(parser=None, hook=current_platform.pre_register_and_update):
        before = {action.dest: repr(action.default) for action in parser._actions}
        hook(parser)
        if is_ours(home_of(sys.excepthook)):
            altered.add("hook excepthook")
        after = {action.dest: repr(action.default) for action in parser._actions}
        altered.update(differences("default", before, after))

    with patch.object(
        type(current_platform), "pre_register_and_update", staticmethod(watched_hook)
    ):
        return make_arg_parser(FlexibleArgumentParser()).parse_args(arguments)


def generate(options):
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": 64, "max_num_seqs": 1, "num_gpu_blocks_override": 8}
    llm = LLM(language_model_only=True, **sizes, **options)
    llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=3))
    assert llm.collective_rpc("hpu_specdec_stats")[0]["steps"] > 0
    return llm.llm_engine


def serve(options):
    """vLLM's own start of a server, but with no socket, and with the engine in this process."""
    import uvicorn
    from uvicorn.lifespan.on import LifespanOn
    from vllm.entrypoints.launchers.api_server import entry as api_server

    async def run_server_worker(address, sock, args):
        engine = generate(options)
        engine.errored = False
        app = api_server.build_app(args, ("generate",))
        app.state.engine_client, app.state.log_stats = engine, False
        app.state.openai_serving_models = SimpleNamespace()
        app.state.server = server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        server.config.load()
        before = dict(vars(server.config))
        lifespan = LifespanOn(server.config)
        await lifespan.startup()
        assert not lifespan.should_exit
        altered.update(differences("uvicorn", before, vars(server.config)))

    replaced = {"setup_server": lambda *_, **__: (0, 0), "run_server_worker": run_server_worker}
    with patch.multiple(api_server, **replaced):
        asyncio.run(api_server.run_server(parse(["--model", options["model"]])))


def main(report, first, *others):
    gc.disable()  # Collecting would take much of the time that the imports do.
    sys.argv[1:] = ["serve"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    sys.addaudithook(watch_environment)
    signal.signal, importlib._bootstrap._load_unlocked = watched_signal, watched_import
    import torch._dynamo
    from vllm.model_executor.models import registry

    import hpu_specdec
    from hpu_specdec.devices import device_class

    # vLLM would start a Python for each model class that it has not seen.
    with patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
        serve(json.loads(first))
        engines = [generate(json.loads(options)) for options in others]
    device_class("cpu")().peak_memory(lambda: None)

    # A process runs models on one device only, so the Gaudi's code is just started.
    gaudi = device_class("sim")
    before = torch._dynamo.config.get_config_copy()
    gaudi.configure(engines[0].vllm_config)
    gaudi(card=0)
    altered.update(differences("dynamo", before, torch._dynamo.config.get_config_copy()))
    for module in pkgutil.walk_packages(hpu_specdec.__path__, "hpu_specdec."):
        if not module.name.startswith(("hpu_specdec.tools", "hpu_specdec.training")):
            importlib.import_module(module.name)  # Importing it might alter something.

    found = altered | set(changes())
    sys.modules["vllm.v1.core.sched.scheduler"].Scheduler.schedule = print
    patched = set(changes()) - found
    Path(report).write_text(json.dumps({"altered": sorted(found), "patched": sorted(patched)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
