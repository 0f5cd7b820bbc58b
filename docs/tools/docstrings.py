"""A Griffe extension, which fills in what the API reference cannot read from the source alone."""

import inspect
import re

import griffe

import ovl_tf

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def function_from(name, function):
    parameters = [
        griffe.Parameter(each, kind=griffe.ParameterKind.positional_or_keyword)
        for each in inspect.signature(function).parameters
    ]
    found = griffe.Function(name, parameters=griffe.Parameters(*parameters))
    found.docstring = griffe.Docstring(function.__doc__, parent=found)
    return found


def fence_examples(item):
    if item.docstring:
        item.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", item.docstring.value)
    for member in item.members.values():
        if not member.is_alias:
            fence_examples(member)


class Complete(griffe.Extension):
    def on_package(self, *, pkg, **kwargs):
        # Most math functions are made by a call, so the source shows them as variables.
        functions = pkg["frontend.values.functions"]
        for name in ovl_tf.__all__:
            member = functions.members.get(name)
            if member is not None and not member.is_alias and member.is_attribute:
                functions.set_member(name, function_from(name, getattr(ovl_tf, name)))
        # Griffe takes a class's signature from `__init__`, and this class has only `__new__`.
        pkg["ir.types.DType"].set_member("__init__", pkg["ir.types.DType.__new__"])
        fence_examples(pkg)
