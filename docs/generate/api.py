"""Makes the API page from the docstrings of the public names."""

import ast
import importlib
import inspect
import re
import textwrap

from docs.generate import DOCS

PAGE = DOCS / "api.md"
MODULES = [
    "tilemax",
    "tilemax.masks",
    "tilemax.scores",
    "tilemax.layers",
    "tilemax.layers.linen",
    "tilemax.tile",
    "tilemax.reference",
]
_INTRODUCTION = """\
# API

`python -m docs.generate` writes this page from the docstrings, whose examples the tests run. The
names here are public, and everything under `tilemax.kernels` is internal.

In shapes, `*B` is any number of batch axes, `T` the queries, `S` the keys, `H` the heads, `Hkv` the
key heads, and `D` and `Dv` the features of a key and of a value. The examples start from:

```python
{imports}
```"""
IMPORTS = "import jax\nimport jax.numpy as jnp\n\nimport tilemax\nfrom tilemax import masks, scores"
_DONE = {f">>> {line}" for line in IMPORTS.splitlines()}
_VALUES = {
    "Backend": 'The type of `backend=`: `Literal["pallas", "interpret", "xla"]`.',
    "__version__": "The release, as a string.",
}


def documented(module_name):
    """The module's functions and classes by name, each class followed by its own methods."""
    module = importlib.import_module(module_name)
    for name in sorted(set(module.__all__) - set(_VALUES), key=str.lower):
        thing = getattr(module, name)
        if inspect.isclass(thing):
            yield name, thing
            for method in vars(thing):
                member = getattr(thing, method, None)
                is_public = method == "__call__" or not method.startswith("_")
                if is_public and inspect.isroutine(member) and "Args:" in (member.__doc__ or ""):
                    yield f"{name}.{method}", member
        elif not inspect.ismodule(thing):
            yield name, thing if inspect.isroutine(thing) else thing.__call__


def sections(thing):
    """The docstring's parts by title. The text before the first title is under ""."""
    text, *rest = re.split(r"^(\w+):\n", inspect.cleandoc(thing.__doc__ or ""), flags=re.MULTILINE)
    titled = zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True)
    return {title: body.strip() for title, body in [("", text), *titled]}


def arguments(section):
    """Each entry's names and its text."""
    entries = (" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", section) if entry)
    return [(names.split(", "), text) for names, text in (x.split(": ", 1) for x in entries)]


def parameters(function):
    """As the source has them, without annotations, so that they read alike on any JAX."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    for argument in ast.walk(definition.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return [x for x in ast.unparse(definition.args).split(", ") if x not in ("self", "cls", "")]


def _entry(name, thing):
    yield f"### `{name}`"
    function = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    # The constructors that dataclasses write have no source.
    if function and inspect.unwrap(function).__code__.co_filename.endswith(".py"):
        call = f"{name}({', '.join(parameters(function))})"
        yield f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"
    for title, body in sections(thing).items():
        if title in ("Args", "Attributes"):
            items = (f"- `{'`, `'.join(names)}`: {text}" for names, text in arguments(body))
            yield "\n".join(items)
        elif title == "Example":
            lines = (line for line in body.splitlines() if line not in _DONE)
            yield "\n".join(["```pycon", *lines, "```"])
        else:
            yield f"**{title}:** {body}" if title else body


def page():
    parts = [_INTRODUCTION.format(imports=IMPORTS)]
    parts.append(" · ".join(f"[{x}](#{x.replace('.', '')})" for x in MODULES))
    for name in MODULES:
        module = importlib.import_module(name)
        parts += [f"## {name}", inspect.cleandoc(module.__doc__)]
        parts += [part for entry in documented(name) for part in _entry(*entry)]
        parts += [f"### `{x}`\n\n{text}" for x, text in _VALUES.items() if x in module.__all__]
    return "\n\n".join(parts) + "\n"
