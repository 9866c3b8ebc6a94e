"""The manifests: against Kubernetes' schemas, and their containers run outside a cluster."""

import re
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import kubernetes_validate
import pytest
import yaml

from coordinator.cli import main as coordinator_command
from tests.deploy.containers import DEPLOY, Container, Image, Network, cluster_secrets
from tests.support.models import ANSWER, answer_from, small_model
from tests.support.processes import TIMEOUT

BASE = DEPLOY / "kubernetes" / "base"
KUSTOMIZATION = yaml.safe_load((BASE / "kustomization.yaml").read_text())
RESOURCES = {
    (resource["kind"], resource["metadata"]["name"]): resource
    for file in KUSTOMIZATION["resources"]
    for resource in yaml.safe_load_all((BASE / file).read_text())
}
FIRST, SECOND, THIRD = (f"coordinator-{number}.coordinator" for number in range(3))


def pod_of(name):
    return RESOURCES["StatefulSet", name]["spec"]["template"]["spec"]


def container_of(name):
    return pod_of(name)["containers"][0]


def environment_of(name, pod):
    values = {}
    for entry in container_of(name)["env"]:
        match entry.get("valueFrom"):
            case None:
                value = re.sub(r"\$\((\w+)\)", lambda m: values[m[1]], entry["value"])
            case {"secretKeyRef": {"optional": True}}:
                continue
            case {"secretKeyRef": {"key": key}}:
                value = cluster_secrets()[key]
            case {"fieldRef": {"fieldPath": "metadata.name"}}:
                value = pod
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                value = "1"
        values[entry["name"]] = value
    return values


def start(network, name, host, **changes):
    container = container_of(name)
    mounts = [mount for mount in container["volumeMounts"] if "subPath" in mount]
    files = {mount["mountPath"]: cluster_secrets()[mount["subPath"]] for mount in mounts}
    environment = environment_of(name, host.partition(".")[0]) | changes
    image = container["image"].partition(":")[0]
    return Container(network, host, image, environment, container.get("command"), files)


def probe(running, name, kind):
    container = container_of(name)
    check = container[f"{kind}Probe"]
    if "exec" in check:
        return running.passes(check["exec"]["command"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    return running.get(ports[check["httpGet"]["port"]], check["httpGet"]["path"]).is_success


def client(network, host, key="API_KEY", name="tutti"):
    headers = {"Authorization": f"Bearer {cluster_secrets()[key]}", "Host": f"{name}:8000"}
    return httpx.Client(base_url=network.url(host, 8000), headers=headers, timeout=TIMEOUT)


@pytest.mark.parametrize("key", RESOURCES, ids="/".join)
def test_a_resource_fits_its_schema(key):
    assert kubernetes_validate.validate(RESOURCES[key], kubernetes_validate.latest_version(), True)


@pytest.mark.parametrize("name", ["coordinator", "worker"])
def test_a_pod_has_time_to_drain_and_runs_as_its_images_user(name):
    pod, container = pod_of(name), container_of(name)
    drain = next(p.default for p in coordinator_command.params if p.name == "drain_timeout")
    pause = (
        int(container["lifecycle"]["preStop"]["exec"]["command"][1])
        if "lifecycle" in container
        else 0
    )
    assert pod["terminationGracePeriodSeconds"] > pause + drain
    image = Image.named(container["image"].partition(":")[0])
    assert pod["securityContext"]["runAsUser"] == int(image.user)
    assert pod["enableServiceLinks"] is False, "the Service `tutti` would set TUTTI_PORT"


def test_workers_can_reach_a_coordinator_that_is_not_ready():
    coordinators = RESOURCES["StatefulSet", "coordinator"]["spec"]
    service = RESOURCES["Service", coordinators["serviceName"]]["spec"]
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]


def test_a_worker_finds_every_coordinator_and_its_probes_tell_the_truth(tmp_path):
    network = Network(tmp_path, ["redis", FIRST, SECOND, THIRD])
    with ExitStack() as held:
        model = f"m={small_model()}"
        worker = held.enter_context(start(network, "worker", "worker-0", TUTTI_MODEL=model))
        redis = held.enter_context(start(network, "redis", "redis"))
        redis.wait_for(lambda: probe(redis, "redis", "readiness"))
        # The third is not in TUTTI_JOIN, and the second, which is, never starts.
        third = held.enter_context(start(network, "coordinator", THIRD))
        third.wait_for(lambda: probe(third, "coordinator", "startup"))
        worker.wait_for_output("Engine")
        assert probe(worker, "worker", "startup") and probe(worker, "worker", "liveness")
        assert not probe(worker, "worker", "readiness")
        assert not probe(third, "coordinator", "readiness")

        first = held.enter_context(start(network, "coordinator", FIRST))
        for running, name in ((worker, "worker"), (first, "coordinator"), (third, "coordinator")):
            running.wait_for(lambda r=running, n=name: probe(r, n, "readiness"), "readiness")
        for host, name in ((FIRST, "tutti"), (THIRD, "tutti.tutti.svc.cluster.local")):
            with client(network, host, name=name) as http:
                assert answer_from(SimpleNamespace(http=http)) == ANSWER

        with client(network, FIRST, "ADMIN_KEY") as http:
            (node,) = http.get("/api/cluster").json()["nodes"]
            http.post(f"/api/nodes/{node['name']}/drain", json={}).raise_for_status()
        assert not probe(worker, "worker", "readiness")
        assert probe(worker, "worker", "liveness")
