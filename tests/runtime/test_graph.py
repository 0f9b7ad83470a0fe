"""A stage's graph, with Dask and without it."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock import InputError, spec
from oarlock.errors import ClusterError
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.graph import BRANCHES, Graph, Known, Tree
from support import graphs
from support.commands import wait_until


@pytest.fixture
def graph(client):
    with Cluster(spec.ClusterOptions(), client=client) as cluster, Graph(cluster, "test") as graph:
        yield graph


@given(st.lists(st.lists(st.integers(), max_size=3), max_size=100))
def test_a_tree_takes_every_value_once(nodes):
    graph = Graph(Cluster(spec.ClusterOptions()), "test")
    tree = Tree(graph, "sum", lambda *lists: [value for one in lists for value in one])
    for values in nodes:
        tree.add(Known([[value] for value in values]))
    (found,) = graph.values(tree.total())
    assert sorted(found) == sorted(value for values in nodes for value in values)


def test_no_task_of_a_tree_takes_more_than_a_few_of_each_level(graph, client):
    with graphs.recorded(client) as recorded:
        tree = Tree(graph, "sum", lambda *numbers: sum(numbers))
        for number in range(70):
            tree.add(graph.submit("leaf", lambda one: [one], Known([number])))
        assert graph.result(tree.total(), "Adding") == sum(range(70))
    assert graphs.edges(recorded)["test-leaf", "test-sum"] == 70
    assert max(map(len, recorded.values())) == BRANCHES


def test_an_error_of_oarlocks_comes_through_and_any_other_is_the_clusters(graph):
    def fail(error):
        raise error

    with pytest.raises(InputError, match=r"^bad line$"):
        graph.values(graph.submit("fail", fail, Known([InputError("bad line")])))
    with pytest.raises(ClusterError, match=r"test-fail-1-\w+: KeyError"):
        graph.values(graph.submit("fail", fail, Known([KeyError("a")])))


def test_a_graph_leaves_nothing_at_the_scheduler(client):
    def held(dask_scheduler):
        names = [*dask_scheduler.tasks, *dask_scheduler.extensions["variables"].variables]
        return [name for name in names if name.startswith("left-")]

    with Cluster(spec.ClusterOptions(), client=client) as cluster, Graph(cluster, "left") as graph:
        large = graph.put("large", bytes(1 << 20))
        assert graph.result(graph.call("size", len, large), "Sizing") == 1 << 20
        graph.submit("slow", lambda: [time.sleep(0.5)])
        assert client.run_on_scheduler(held)
    wait_until(lambda: not client.run_on_scheduler(held), 10)
