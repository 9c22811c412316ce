"""The cards of a real cluster's nodes."""

import pytest
from playwright.sync_api import expect

from tests.clusters import HEAD, Cluster, obstacle
from tests.console.steps import fits
from tests.servers import Server

pytestmark = [pytest.mark.long, pytest.mark.skipif(bool(obstacle()), reason=str(obstacle()))]


@pytest.fixture(scope="module", autouse=True)  # before the browser, which must start in the head's namespace
def cluster(cache):
    with Cluster(cache.parent.parent, cache / "kernels") as cluster:
        yield cluster


def test_a_card_follows_its_node_through_a_loss_and_a_return(cluster, new_home, visit, tiny):
    with Server(new_home(), "--ray", HEAD, env=cluster.env) as server:
        server.put("near", tiny, labels={"zone": "a"})
        page = visit(server, "models", viewport={"width": 360, "height": 700})
        cards, row = page.locator(".nodes .card"), page.get_by_role("article", name="near")
        first, memory = cards.filter(has_text="zone=a"), page.locator(".memory")
        expect(first.locator(".chip")).to_have_text("near")
        expect(cards.filter(has_text="zone=b")).to_contain_text("0 of 1 GPU in use")
        expect(memory).to_contain_text("of 8 GiB")
        assert fits(page)

        cluster.kill("a")
        expect(first.locator(".badge")).to_have_text("down")
        expect(memory).to_contain_text("0 B of 4 GiB")
        expect(row.locator(".badge")).not_to_have_text("ready")
        cluster.start("a")
        expect(cards.locator(".badge")).to_have_text(["alive", "alive"])
        assert server.ask("near")
        expect(first.locator(".chip")).to_have_text("near")
        expect(row.get_by_role("alert")).to_have_count(0)
