"""Adjusts the API reference where static analysis is not enough; runs after griffe-typingdoc."""

import copy

import griffe

BLOCKING_CLIENT = "pipeclient.blocking.Client"


class DocumentClientMethods(griffe.Extension):
    """Adds the methods that `blocking.Client` generates from those of `pipeclient.Client`."""

    def __init__(self) -> None:
        self._declarations: dict[str, griffe.Function] = {}

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        # Keep the declarations under TYPE_CHECKING, which the untyped definitions then replace.
        if func.parent.path == BLOCKING_CLIENT and func.returns is not None:
            self._declarations[func.name] = func

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        if pkg.name != "pipeclient":
            return
        blocking_client, aio_client = pkg["blocking.Client"], pkg["aio.Client"]
        for name, method in pkg["client.client.Client"].functions.items():
            if name.startswith("_"):
                continue
            blocking_method = copy.copy(self._declarations.get(name, method))
            blocking_method.docstring = method.docstring
            blocking_method.labels = method.labels - {"async"}
            blocking_method.runtime = True
            blocking_client.members[name] = blocking_method
            blocking_method.parent = blocking_client
            if name in aio_client.members and aio_client[name].docstring is None:
                aio_client[name].docstring = method.docstring


class UnwrapAnnotated(griffe.Extension):
    """Shows `Annotated[T, Doc(...)]` as `T`, since the text is already the description."""

    def on_attribute(self, *, attr: griffe.Attribute, **_: object) -> None:
        attr.annotation = unwrap_annotation(attr.annotation)

    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        for section in func.docstring.parsed if func.docstring else ():
            if isinstance(section, griffe.DocstringSectionOtherParameters):
                for parameter in section.value:
                    parameter.annotation = unwrap_annotation(parameter.annotation)


def unwrap_annotation(annotation: griffe.Expr | str | None) -> griffe.Expr | str | None:
    if isinstance(annotation, griffe.ExprSubscript) and annotation.canonical_name == "Annotated":
        return annotation.slice.elements[0]
    return annotation
