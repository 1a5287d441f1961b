"""Prints, as JSON, the names that the docs under ROOT show of the importable pipeclient.

python documented_names.py ROOT

A name is a dotted path, or `path:member` for a member of a class.
"""

import annotationlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

import pipeclient
import server_stub

DOTTED_PATH = re.compile(r"\b(?:pipeclient|server_stub)(?:\.\w+)+")
FROM_IMPORT = re.compile(r"^from ((?:pipeclient|server_stub)\S*) import (.+)$", re.MULTILINE)
API_ENTRY = re.compile(r"^::: (\S+)\n(?: +options: (.*))?", re.MULTILINE)
CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)


def get_members(cls):
    """Return the public members of `cls`, including fields and attributes set through `self`."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names.update(getattr(base, "__static_attributes__", ()))
        names.update(annotationlib.get_annotations(base, format=annotationlib.Format.STRING))
    return {name for name in names if not name.startswith("_")}


def is_defined(name):
    path, _, member = name.partition(":")
    try:
        target = pkgutil.resolve_name(path)
    except ImportError, AttributeError:
        return False
    return not member or member in get_members(target)


def list_module_entries(module, options):
    name_filter = re.search(r'filters: \["(.*?)"\]', options)
    defined_names = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    ]
    return [
        f"{module.__name__}.{name}"
        for name in getattr(module, "__all__", defined_names)
        if re.match(name_filter[1] if name_filter else "[^_]", name)
    ]


def list_shown_members(cls, options, code):
    """Return the members of `cls` that its API entry with `options`, or the docs' `code`, shows."""
    members = get_members(cls)
    # The standard library's members, such as `dict.keys`, are not part of this API.
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in sys.stdlib_module_names:
            members -= set(dir(base))
    if "members: false" in options:
        shown = re.findall(r"^ +(\w+):", cls.__doc__ or "", re.MULTILINE)
        shown += re.findall(rf"\b{cls.__name__}\.(\w+)", code)
        if "merge_init_into_class: false" not in options:
            shown += inspect.signature(cls).parameters
        return members.intersection(shown)

    def is_hidden(member):
        """The reference omits a property without a docstring, but a page may name it."""
        value = getattr(cls, member, None)
        is_named = re.search(rf"[.`]{member}\b", code)
        return isinstance(value, property) and not value.__doc__ and not is_named

    return {member for member in members if not is_hidden(member)}


def collect_names(root):
    pages = [root / "README.md", *root.glob("docs/*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    code = " ".join(CODE.findall(text))
    code_words = set(re.findall(r"\w+", code))
    api_options = dict(API_ENTRY.findall(text))

    paths = set(DOTTED_PATH.findall(text))
    for module_name, imported in FROM_IMPORT.findall(text):
        paths.update(f"{module_name}.{name}" for name in imported.split(", "))
    for package in (pipeclient, server_stub):
        paths.update(f"{package.__name__}.{name}" for name in code_words & set(package.__all__))
    for path, options in api_options.items():
        if inspect.ismodule(target := pkgutil.resolve_name(path)):
            paths.update(list_module_entries(target, options))

    names = set(paths)
    for path in paths:
        if inspect.isclass(cls := pkgutil.resolve_name(path)):
            members = list_shown_members(cls, api_options.get(path, ""), code)
            names.update(f"{path}:{member}" for member in members)
    return sorted(names)


if __name__ == "__main__":
    print(json.dumps({"package": pipeclient.__file__, "names": collect_names(Path(sys.argv[1]))}))
