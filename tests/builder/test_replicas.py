"""Replicas and their collectives, against NumPy."""

import numpy as np
import pytest

import tensmith
import tensmith.builder as popxl
from tensmith import TensmithError
from tensmith.builder import ops
from tensmith.builder.ops import collectives
from tensmith.builder.transforms import autodiff


def store(*tensors):
    for x in tensors:
        ops.host_store(popxl.d2h_stream(x.shape, x.dtype), x)


@pytest.mark.parametrize(
    ("stride", "size", "groups"),
    [(1, None, [[0, 1, 2, 3]]), (1, 2, [[0, 1], [2, 3]]), (2, 2, [[0, 2], [1, 3]])],
)
def test_collectives_within_groups(stride, size, groups, device, rng):
    ir, data = popxl.Ir(4), rng.integers(1, 9, (4, 3, 4)).astype(np.float32)
    group = ir.replica_grouping(stride, size)
    with ir.main_graph:
        x = popxl.variable(data, replica_grouping=ir.replica_grouping(group_size=1))
        store(*(collectives.replicated_all_reduce(x, how, group) for how in ("mean", "mul", "max")))
        store(
            collectives.replicated_all_gather(x, 1, group),
            collectives.replicated_slice(x, 1, group),
        )
        shard = collectives.replicated_reduce_scatter(x[:, :3], "square_add", group, True)
        store(shard, collectives.replicated_all_gather(shard * 2, group=group))
    results = list(popxl.Session(ir, device).run().values())
    for members in groups:
        own, count = data[members], len(members)
        squares = (own[..., :3] ** 2).sum(0)
        for rank, replica in enumerate(members):
            expected = [own.mean(0), own.prod(0), own.max(0), np.concatenate(own, 1)]
            expected.append(np.split(data[replica], count, 1)[rank])
            expected += np.split(np.pad(squares.ravel(), (0, -9 % count)), count)[rank], 2 * squares
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_array_equal(result[replica], wanted, strict=True)


def test_the_gradients_of_collectives(rng):
    def forward(x):
        gathered = collectives.replicated_all_gather(x, output_shape="new_axis")
        return collectives.replicated_all_reduce(x), gathered, collectives.replicated_slice(x)

    ir, data = popxl.Ir(2), np.float32([[1, 2], [10, 20]])
    with ir.main_graph:
        x = popxl.variable(data, replica_grouping=ir.replica_grouping().transpose())
        graph = ir.create_graph(forward, x)
        for output, seed in zip(
            graph.outputs, (x, ops.concat([x[None], -x[None]]), x[:1]), strict=True
        ):
            store(*ops.call(autodiff(graph, [output]).graph, seed))
    results = [y.tolist() for y in popxl.Session(ir).run().values()]
    assert results == [[[11, 22]] * 2, [[1, 2], [-10, -20]], [[1, 10]] * 2]


def test_variables_by_group_in_shards_and_in_a_file(tmp_path):
    ir = popxl.Ir(4)
    pairs, data = ir.replica_grouping(2, 2), np.arange(8).reshape(2, 4)
    with ir.main_graph:
        given = ops.host_load(stream := popxl.h2d_stream([], popxl.int32, "given"))
        grouped = popxl.variable(data, replica_grouping=pairs)
        everyone = popxl.variable(5, retrieval_mode="all_replicas")
        whole, shard = popxl.replica_sharded_variable(data, replica_grouping=pairs)
        store(
            grouped[0] + popxl.variable(100), collectives.replicated_all_gather(shard, group=pairs)
        )
        everyone += given
        shard += given
    session = popxl.Session(ir)
    firsts, gathered = session.run({stream: np.arange(4)}).values()
    assert firsts.tolist() == [100, 104, 100, 104] and gathered.tolist() == 2 * data.tolist()
    assert session.get_tensor_data(everyone).tolist() == [5, 6, 7, 8]
    assert session.get_tensor_data(whole).tolist() == [[0, 1, 4, 5], [5, 6, 9, 10]]
    session.write_variable_data(grouped, -data.astype(np.int32))
    assert session.get_tensor_data(grouped).tolist() == (-data).tolist()
    session.save(tmp_path / "m.tsm")
    firsts, _ = tensmith.load(tmp_path / "m.tsm")(given=[0] * 4).values()
    assert firsts.tolist() == [100, 96, 100, 96]


@pytest.mark.parametrize("is_collective", [False, True])
def test_each_replica_takes_its_own_branch_unless_that_has_a_collective(is_collective, device):
    def then(total: popxl.TensorByRef):
        x = ops.host_load(rows)
        total += collectives.replicated_all_reduce(x) if is_collective else x

    ir = popxl.Ir(2)
    ir.num_host_transfers = 2
    with ir.main_graph:
        flags, rows = popxl.h2d_stream([], popxl.bool), popxl.h2d_stream([], popxl.int32)
        total = popxl.variable(0, retrieval_mode="all_replicas")
        for _ in range(2):
            sides = ir.create_graph(then, total), ir.create_graph(lambda: None)
            ops.conditional(ops.host_load(flags), *sides, [total])
    session, data = popxl.Session(ir, device), {rows: np.int32([[1, 10], [2, 20]])}
    session.run(data | {flags: np.array([[False] * 2, [True] * 2])})
    assert session.get_tensor_data(total).tolist() == ([11, 11] if is_collective else [1, 10])
    parting = data | {flags: np.array([[True, False], [True, True]])}
    if is_collective:
        with pytest.raises(TensmithError, match="all replicas must take the same"):
            session.run(parting)
    else:
        session.run(parting)
        assert session.get_tensor_data(total).tolist() == [4, 20]


def test_mistakes_with_groups():
    ir = popxl.Ir(4)
    with ir.main_graph:
        with pytest.raises(ValueError, match="do not form"):
            ir.replica_grouping(group_size=3)
        with pytest.raises(ValueError, match="a row for each of 2"):
            popxl.variable([1, 2, 3], replica_grouping=ir.replica_grouping(group_size=2))
        with pytest.raises(ValueError, match="in groups already"):
            ir.replication_factor = 2
