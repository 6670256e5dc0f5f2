"""A custom pass that makes a matrix product run between two steps that would otherwise fuse."""

import torch

import tensmith


def model(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    c = a + 1
    d = b @ b
    e = c * 2
    return d, e


def product_in_between(graph: torch.fx.Graph) -> None:
    c, d, e = (node for node in graph.nodes if node.op == "call_function")
    tensmith.preserve_node_ordering(graph, {d: [c], e: [d]})


def main() -> None:
    inputs = torch.randn(256, 256), torch.randn(256, 256)
    for label, passes in (("free", []), ("ordered", [product_in_between])):
        fast = tensmith.compile(model, inputs, passes=passes)
        torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=0, atol=1e-3)
        print(f"{label}: {' | '.join(' '.join(step.ops) for step in fast.plan)}")


if __name__ == "__main__":
    main()
