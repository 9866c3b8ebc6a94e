"""The Compose file's services, run outside containers, and the monitoring that reads them."""

import json
import re
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import promql_parser
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.containers import DEPLOY, IMAGES, Container, Network, cluster_secrets
from tests.support.models import ANSWER, answer_from, small_model
from tests.support.processes import TIMEOUT

COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
SERVICES = COMPOSE["services"]
BOARD = json.loads((DEPLOY / "grafana" / "tutti.json").read_text())


def interpolate(text, variables):
    def value(match):
        name, rule, word = match.groups()
        return "$" if not name else variables.get(name, word) if rule == ":-" else variables[name]

    return re.sub(r"\$\$|\$\{(\w+)(:[-?])?([^}]*)\}", value, text)


def secret_files(service):
    return {
        secret["target"]: cluster_secrets()[COMPOSE["secrets"][secret["source"]]["environment"]]
        for secret in SERVICES[service].get("secrets", [])
    }


def start(network, name):
    service, variables = SERVICES[name], cluster_secrets() | {"MODEL": f"m={small_model()}"}
    environment = {k: interpolate(v, variables) for k, v in service["environment"].items()}
    command = [interpolate(word, variables) for word in service.get("command", [])]
    return Container(network, name, service["image"], environment, command, secret_files(name))


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("compose"), SERVICES)
    with ExitStack() as held:
        redis = held.enter_context(start(network, "redis"))
        redis.wait_for(lambda: redis.passes(SERVICES["redis"]["healthcheck"]["test"][1:]))
        coordinator = held.enter_context(start(network, "coordinator"))
        worker = held.enter_context(start(network, "worker"))
        headers = {"Authorization": f"Bearer {cluster_secrets()['API_KEY']}"}
        url = network.url("coordinator", 8000)
        http = held.enter_context(httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT))
        worker.wait_for(
            lambda: worker.get(8001, "/ready").is_success and http.get("/ready").is_success
        )
        yield SimpleNamespace(redis=redis, coordinator=coordinator, worker=worker, http=http)


def scrape(stack):
    """As Prometheus is configured to."""
    (job,) = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())[
        "scrape_configs"
    ]
    (target,) = job["static_configs"][0]["targets"]
    key = secret_files("prometheus")["/etc/prometheus/" + job["authorization"]["credentials_file"]]
    headers = {"Host": target, "Authorization": f"Bearer {key}"}
    response = stack.coordinator.get(target.partition(":")[2], "/metrics", headers=headers)
    families = text_string_to_metric_families(response.raise_for_status().text)
    return {sample.name: sample for family in families for sample in family.samples}


def test_the_services_answer_a_chat_behind_a_key(stack):
    assert answer_from(stack) == ANSWER
    assert stack.coordinator.get(8000, "/v1/models").status_code == 401


def test_redis_is_in_use_and_needs_its_password(stack):
    assert scrape(stack)["tutti_redis_down"].value == 0
    assert stack.redis.passes(["sh", "-c", "redis-cli -p 6379 keys '*' | grep -q tutti"])
    without = "unset REDISCLI_AUTH; redis-cli -p 6379 ping | grep -q NOAUTH"
    assert stack.redis.passes(["sh", "-c", without])


def test_the_images_health_checks_pass(stack):
    for container in (stack.coordinator, stack.worker):
        assert container.passes(container.image.health_check)


def test_no_secret_is_logged(stack):
    logs = stack.redis.output + stack.coordinator.output + stack.worker.output
    assert [name for name, value in cluster_secrets().items() if value in logs] == []


@pytest.mark.linux  # the process's CPU time is read from /proc
def test_the_board_names_only_metrics_and_labels_that_exist(stack):
    answer_from(stack)
    labels = {name: {*sample.labels, "job", "instance"} for name, sample in scrape(stack).items()}
    labels["up"] = {"job", "instance"}
    for target in (target for panel in BOARD["panels"] for target in panel["targets"]):
        query, selectors = target["expr"].replace("$__rate_interval", "1m"), []
        promql_parser.walk(
            promql_parser.parse(query), lambda node, found=selectors: note(node, found)
        )
        used = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
        used += re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert selectors, query
        for selector in selectors:
            assert {*used, *(m.name for m in selector.matchers.matchers)} <= labels[selector.name]
    metric, label = re.findall(r"\w+", BOARD["templating"]["list"][1]["query"])[1:]
    assert label in labels[metric]


def note(node, selectors):
    node = getattr(node, "vector_selector", node)
    if isinstance(node, promql_parser.VectorSelector):
        selectors.append(node)


def test_each_file_that_compose_names_is_there():
    for service in SERVICES.values():
        for mount in service.get("volumes", []):
            source = mount.partition(":")[0]
            assert source in COMPOSE["volumes"] or (DEPLOY / source).is_file()
        if build := service.get("build"):
            dockerfile = DEPLOY / build["context"] / build["dockerfile"]
            assert dockerfile.samefile(DEPLOY / "docker" / f"{IMAGES[service['image']]}.Dockerfile")


def test_sigterm_ends_each_service_cleanly(stack):
    """Last, since it ends the stack."""
    for container in (stack.worker, stack.coordinator):
        container.popen.send_signal(signal.SIGTERM)
        assert container.exit_status() == 0
        assert not container.passes(container.image.health_check)
