"""A functional model as a flat list of nodes, which can be applied to new inputs with some layers replaced."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
from keras.layers import Layer

from nin_keras.errors import NINError
from nin_keras.layers import MLPConv
from nin_keras.layers.pooling import MapMeans
from nin_keras.utils.arrays import Tensor

Operation = Any  # a layer, or a bare operation such as the one behind `a + b`
CloneFunction = Callable[[Operation], Callable[..., Tensor]]  # returns what to call in place of an operation
CONVOLUTIONS = (keras.layers.Conv2D, keras.layers.DepthwiseConv2D, MLPConv, MapMeans)


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an operation on symbolic tensors."""

    operation: Operation
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    output: Tensor

    @property
    def inputs(self) -> list[Tensor]:
        return _list_tensors(self.arguments)

    @property
    def weights(self) -> list[keras.Variable]:
        return getattr(self.operation, "weights", [])

    @property
    def kernels(self) -> list[keras.Variable]:
        return [weight for weight in self.weights if len(weight.shape) > 1]


class ModelGraph:
    """The nodes of a model with one input, in topological order, with nested models inlined."""

    def __init__(self, model: keras.Model) -> None:
        if not _is_functional(model) or len(model.inputs) != 1:
            raise NINError("Expected a functional or Sequential model with one input of a known shape.")
        self.name: str = model.name
        self.nodes: list[Node] = []
        self.input = keras.Input(model.inputs[0].shape[1:])
        # Keras would compile the clone of a compiled model, and has no `call_function` for a Sequential one.
        uncompiled = keras.Model(model.inputs[0], model.outputs[0] if len(model.outputs) == 1 else model.output)
        self.output = keras.models.clone_model(
            uncompiled, input_tensors=self.input, clone_function=reuse_operation, call_function=self._record_call
        ).output
        self._producers = {id(tensor): node for node in self.nodes for tensor in _list_tensors(node.output)}

    def _record_call(self, operation: Operation, *args: Any, **kwargs: Any) -> Tensor:
        if _is_functional(operation) and len(operation.inputs) == 1:
            inputs = keras.tree.flatten(args[0])[0]
            return ModelGraph(operation).apply(inputs, lambda inner: functools.partial(self._record_call, inner))
        self.nodes.append(Node(operation, (args, kwargs), operation(*args, **kwargs)))
        return self.nodes[-1].output

    @property
    def layers(self) -> list[Layer]:
        return list(dict.fromkeys(node.operation for node in self.nodes if isinstance(node.operation, Layer)))

    def get_producer(self, tensor: Tensor) -> Node | None:
        """Return the node that outputs `tensor`, or None for the model's input."""
        return self._producers.get(id(tensor))

    def get_consumers(self, tensor: Tensor) -> list[Node]:
        return [node for node in self.nodes if any(node_input is tensor for node_input in node.inputs)]

    def find_consuming_convolutions(self, feature_maps: Tensor) -> list[Layer]:
        """Return the convolutions that read `feature_maps`, also through zero padding, or [] if another layer does."""
        convolutions = []
        for node in self.get_consumers(feature_maps):
            is_padding = isinstance(node.operation, keras.layers.ZeroPadding2D)
            if is_padding and (padded_consumers := self.find_consuming_convolutions(node.output)):
                convolutions += padded_consumers
            elif can_absorb_input_scale(node.operation):
                convolutions.append(node.operation)
            else:
                return []
        return convolutions

    def get_nodes_between(self, start: Tensor, end: Any) -> list[Node]:
        """Return the nodes that `end` depends on, back to the tensor `start`."""
        needed_ids, nodes = set(map(id, _list_tensors(end))), []
        for node in reversed(self.nodes):
            if any(id(tensor) in needed_ids and tensor is not start for tensor in _list_tensors(node.output)):
                needed_ids.update(map(id, node.inputs))
                nodes.append(node)
        return nodes[::-1]

    def apply(
        self, inputs: Tensor, clone_function: CloneFunction | None = None, start: Tensor = None, end: Any = None
    ) -> Any:
        """Apply part of the graph to `inputs`, and return the new value of `end`.

        Args:
            inputs: The tensor that takes the place of `start`.
            clone_function: It is called once per operation, also for a shared layer. By default the new graph shares
                this one's layers.
            start: A tensor of this graph. The default is its input.
            end: A tensor of this graph, or a structure of them. The default is its output.
        """
        start, end = self.input if start is None else start, self.output if end is None else end
        get_replacement = functools.cache(clone_function or reuse_operation)
        new_tensors = {id(start): inputs}

        def get_new_value(leaf: Any) -> Any:
            return new_tensors[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf

        for node in self.get_nodes_between(start, end):
            args, kwargs = keras.tree.map_structure(get_new_value, node.arguments)
            outputs = _list_tensors(get_replacement(node.operation)(*args, **kwargs))
            new_tensors.update(zip(map(id, _list_tensors(node.output)), outputs, strict=True))
        return keras.tree.map_structure(get_new_value, end)

    def build_model(
        self, clone_function: CloneFunction | None = None, input_shape: Any = None, end: Any = None
    ) -> keras.Model:
        """Return the result of `apply` on a new input, as a model."""
        inputs = keras.Input(input_shape or self.input.shape[1:], name="images")
        return keras.Model(inputs, self.apply(inputs, clone_function, end=end), name=self.name)


def reuse_operation(operation: Operation) -> Operation:
    return operation


def identity(inputs: Tensor, **_: Any) -> Tensor:
    """The replacement for a layer that is removed."""
    return inputs


def clone_layer(
    operation: Operation,
    initialize: Callable[[Layer], None] | None = None,
    layer_class: type[Layer] | None = None,
    **config_changes: Any,
) -> Callable[..., Tensor]:
    """Return a function that calls a copy of `operation`, whose config has `config_changes`.

    Once the copy is built, `initialize(copy)` sets its weights. By default it gets those of `operation`.
    `layer_class` is the class of the copy, if that differs.
    """
    if not isinstance(operation, Layer) or isinstance(operation, keras.layers.Lambda):  # these have no state to copy
        return operation
    clone = (layer_class or type(operation)).from_config({**operation.get_config(), **config_changes})

    def call(*args: Any, **kwargs: Any) -> Tensor:
        outputs = clone(*args, **kwargs)
        if initialize:
            initialize(clone)
        else:
            clone.set_weights(operation.get_weights())
        return outputs

    return call


def can_absorb_input_scale(operation: Operation) -> bool:
    """Return whether the operation's first weight is a kernel whose axis -2 has an entry per input channel."""
    return type(operation) in CONVOLUTIONS and getattr(operation, "groups", 1) == 1


def iterate_sublayers(layer: Layer) -> Iterator[Layer]:
    """Yield `layer` and every layer nested in it, each parent before its children."""
    yield layer
    attributes = [value for value in vars(layer).values() if isinstance(value, Layer | list | tuple)]
    children = {id(value): value for value in keras.tree.flatten(attributes) if isinstance(value, Layer)}
    for child in children.values():
        yield from iterate_sublayers(child)


def _list_tensors(structure: Any) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, keras.KerasTensor)]


def _is_functional(operation: Operation) -> bool:
    return isinstance(operation, keras.Model) and bool(getattr(operation, "inputs", None))
