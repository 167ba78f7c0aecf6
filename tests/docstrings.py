"""The package's public names, and the examples in its docstrings."""

import doctest
import importlib
import inspect
import re

from tests.pages import ROOT, blocks

ON_RAY = "marl_replay.distributed"  # Run by tests/distributed/on_cluster.py.
IN_AGILERL = "marl_replay.integrations.agilerl"  # Run by tests/integrations/test_agilerl.py.
_NOT_THE_LIBRARY = ("marl_replay.examples", "marl_replay.envs")


def _is_in(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def examples_in(package, without=()):
    """The docstrings that have an example. A module is imported only if it has one."""
    found = []
    for file in sorted((ROOT / package.replace(".", "/")).rglob("*.py")):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if not _is_in(module, (*_NOT_THE_LIBRARY, *without)) and ">>>" in file.read_text():
            found += doctest.DocTestFinder().find(importlib.import_module(module), globs={})
    return [docstring for docstring in found if docstring.examples]


def given_names():
    """What the top of docs/api.md defines for every example."""
    exec(blocks("docs/api.md", "python")[0], names := {"__name__": "example"})
    return names


def run_example(docstring, **names):
    """Returns doctest's report, which is empty if all is as shown. Files go into the working folder."""
    docstring.globs = names | given_names()
    report = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(docstring, out=report.append)
    return "".join(report)


def public_names(module):
    """Its classes and functions, by their full names."""
    module = importlib.import_module(module)
    found = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def public_members(kind):
    """What a class defines or inherits within this package, as it stands in the class that defines it."""
    ours = [base for base in getattr(kind, "__mro__", ()) if base.__module__.startswith("marl_replay.")]
    return {name: value for base in reversed(ours) for name, value in vars(base).items() if not name.startswith("_")}


def lacking(name, value):
    """What a public class or function still needs: an example, or a docstring for itself or a member."""
    text = inspect.cleandoc(value.__doc__ or "")
    faults = [] if re.search(r"^Examples:\n +>>> ", text, re.MULTILINE) else [f"{name} has no example"]
    for member, own in public_members(value).items():
        is_code = hasattr(own, "__get__") and not inspect.ismemberdescriptor(own)
        is_listed = re.search(rf"^    {member}( \(.*\))?: ", text, re.MULTILINE)
        if is_code and not own.__doc__ and not is_listed:
            faults.append(f"{name}.{member} has no docstring")
    return faults
