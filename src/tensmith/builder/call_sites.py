"""What a call, a loop or a branch connects: the tensors of its graphs, and its caller's."""

from collections.abc import Callable, Mapping, Sequence

from tensmith.builder.checks import integer, public
from tensmith.builder.graphs import Graph, Tensor
from tensmith.graph.ir import IllTyped


class CallSiteInfo:
    def __init__(
        self,
        arguments: Mapping[Graph, Sequence[Tensor]],
        outputs: Sequence[Tensor],
        as_called: Mapping[Tensor, Tensor],
        modify: Callable[[Tensor], None],
    ) -> None:
        """`arguments` has those of each graph, and `as_called` the value that each then had."""
        self.called_graph, self.outputs = next(iter(arguments)), tuple(outputs)
        self.inputs = tuple(x for own in arguments.values() for x in own)
        self._as_called, self._modify = as_called, modify
        self._graphs = list(arguments)
        self._parameters = [x for graph in arguments for x in graph.inputs]

    @public
    def parent_input(self, idx: int) -> Tensor:
        return self.inputs[self.graph_to_parent_input_index(idx)]

    @public
    def parent_output(self, idx: int) -> Tensor:
        return self.outputs[self.graph_to_parent_output_index(idx)]

    @public
    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        if graph_tensor in self._parameters:
            return self.inputs[self._parameters.index(graph_tensor)]
        for graph in (x for x in self._graphs if graph_tensor in x.outputs):
            return self.outputs[graph.outputs.index(graph_tensor)]
        raise IllTyped(f"{graph_tensor} is neither an input nor an output of {self.called_graph}")

    @public
    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """Of a tensor that was passed twice, the first."""
        return self._parameters[self._number_of(parent_tensor)]

    @public
    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = True
    ) -> None:
        """As if the graph had taken it by reference."""
        self._modify(self.inputs[self._number_of(parent_tensor)])

    @public
    def graph_to_parent_input_index(self, idx: int) -> int:
        return integer(idx, "the index", 0, len(self.inputs) - 1)

    @public
    def graph_to_parent_output_index(self, idx: int) -> int:
        return integer(idx, "the index", 0, len(self.outputs) - 1)

    parent_to_graph_input_index = graph_to_parent_input_index
    parent_to_graph_output_index = graph_to_parent_output_index

    def as_called(self, graph_tensor: Tensor) -> Tensor:
        """As `graph_to_parent`, but a copy that no later change in place reaches."""
        tensor = self.graph_to_parent(graph_tensor)
        return self._as_called.get(tensor, tensor)

    def _number_of(self, parent_tensor: Tensor) -> int:
        if parent_tensor not in self.inputs:
            raise IllTyped(f"{parent_tensor} is not an input of the call")
        return self.inputs.index(parent_tensor)
