"""Routes every architecture, and counts the faults: census.py [ARCHITECTURE...].

A parameter is judged by the sizes in its model's configuration, by PyTorch's own module types and
by where it lies, and never by the kind that the router found for it.

Gemma 3n's vision tower is a model of timm's, so it needs `pip install timm`.
"""

import sys
from collections import Counter, defaultdict

import architectures
import transformers
from torch import nn

from orthostep._kinds import kinds_of
from orthostep._legacy_routes import legacy_route
from orthostep._router import Router


def todays_routes(model):
    router = Router(kinds=kinds_of(model))
    return {name: router.member(name, it, {}).route for name, it in model.named_parameters()}


def legacy_routes(model):
    tables = {it.weight for it in model.modules() if isinstance(it, nn.Embedding)}
    return {
        name: "adamw" if it in tables else legacy_route(name, it.ndim, ["experts"], None, False)
        for name, it in model.named_parameters()
    }


def sizes(config, *endings):
    """Of the configuration and those inside it."""
    found = set()
    for key, value in {**vars(config), "num_labels": config.num_labels}.items():
        if isinstance(value, transformers.PreTrainedConfig):
            found |= sizes(value, *endings)
        elif key.endswith(endings) and isinstance(value, int) and value > 1:
            found.add(value)
    return found


def judge(model, routes):
    """For each parameter that the evidence speaks of: its name, what it is, and if it is right."""
    labels, tokens = sizes(model.config, "num_labels"), sizes(model.config, "vocab_size")
    experts = sizes(model.config, "experts")
    lists = [
        f"{name}."
        for name, it in model.named_modules()
        if isinstance(it, nn.ModuleList | nn.ModuleDict)
        and any(any(c.children()) for c in it.children())
    ]
    for name, parameter in model.named_parameters():
        path, _, key = name.rpartition(".")
        module, shape, route = model.get_submodule(path), parameter.shape, routes[name]
        is_hidden, to_adamw = name.startswith(tuple(lists)), route == "adamw"
        is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        is_convolution = hasattr(module, "kernel_size") and hasattr(module, "groups")
        # Convolutions score classes but not tokens. Gemma 3n's have as many filters as it has
        # tokens for images.
        scores = labels if is_convolution else labels | tokens
        if sum(size > 1 for size in shape) < 2:
            if is_linear and is_hidden and key == "weight":
                yield name, "hidden linear with one output, so a vector", to_adamw
            else:
                yield name, "vector", to_adamw
        elif hasattr(module, "num_embeddings") or (not is_hidden and shape[0] in scores):
            yield name, "embedding or head", to_adamw
        elif is_convolution and module.groups > 1 and shape[1] == 1:
            yield name, "depthwise filter", to_adamw
        elif is_linear and is_hidden:
            yield name, "hidden linear", not to_adamw
        elif is_hidden and len(shape) == 3 and shape[0] in experts and not is_convolution:
            yield name, "expert stack", route.startswith("stack")
        elif experts and len(shape) == 2 and "Expert" in type(module).__name__ and key[0] in "wv":
            if "Norm" not in type(module).__name__:
                yield name, "expert stack", "blocks" in route
        elif not is_linear and not is_convolution and ("pos" in key or "A_log" in key):
            yield name, "position table or A_log", to_adamw


def main(names):
    transformers.logging.set_verbosity_error()
    seen, built = Counter(), Counter()
    wrong = {rules: defaultdict(list) for rules in (todays_routes, legacy_routes)}
    for name in names:
        try:
            model = architectures.build(name)
        except Exception as error:
            print(f"{name} cannot be built: {' '.join(repr(error).split())[:140]}")
            continue
        built["causal" if name in architectures.CAUSAL else "other"] += 1
        for rules, faults in wrong.items():
            for parameter, what, is_right in judge(model, rules(model)):
                seen[what] += rules is todays_routes
                if not is_right:
                    faults[what].append((name, parameter))
    print(f"transformers {transformers.__version__}: of {len(names)}, built {dict(built)}")
    for rules, faults in wrong.items():
        models = {name for own in faults.values() for name, _ in own}
        print(f"{rules.__name__}: {len(models)} architectures have faults")
        for what, count in seen.items():
            print(f"  {what}: {len(faults[what])} wrong of {count}")
    faults = [(what, *it) for what, own in wrong[todays_routes].items() for it in own]
    for fault in faults:
        print(*fault)
    return bool(faults) or built.total() < len(names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or architectures.CAUSAL + architectures.OTHERS))
