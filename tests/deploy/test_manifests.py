"""The compose file and the Kubernetes manifests, as their own tools read them."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.programs import program

pytestmark = pytest.mark.extended

REPOSITORY = Path(__file__).parents[2]


def output(name, *arguments):
    environment = {"PATH": os.environ["PATH"]}
    return subprocess.check_output([program(name), *arguments], cwd=REPOSITORY, env=environment, text=True)


def compose_services(*options):
    return json.loads(output("docker-compose", *options, "config", "--format", "json"))["services"]


def kubernetes_objects(overlay):
    return {
        each["kind"]: each
        for each in yaml.safe_load_all(output("kubectl", "kustomize", f"deploy/kubernetes/{overlay}"))
    }


def test_compose_serves_on_loopback_with_a_volume():
    (service,) = compose_services().values()
    assert [(port["host_ip"], port["published"]) for port in service["ports"]] == [("127.0.0.1", "8000")]
    assert [(volume["type"], volume["target"]) for volume in service["volumes"]] == [("volume", "/data")]
    assert "localhost" in service["environment"]["LOSSD_ALLOWED_HOSTS"].split(",")


def test_the_gpu_profile_asks_for_a_gpu_and_a_cuda_build_and_a_port_of_its_own():
    service = compose_services("--profile", "gpu")["lossd-gpu"]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert service["build"]["args"]["TORCH_BUILD"].startswith("cu")
    assert [(port["host_ip"], port["published"]) for port in service["ports"]] == [("127.0.0.1", "8001")]


@pytest.mark.parametrize("overlay", ["base", "gpu"])
@pytest.mark.parametrize("kubernetes", ["1.30", "1.34"])
def test_the_manifests_fit_the_kubernetes_schemas(overlay, kubernetes):
    from kubernetes_validate import ValidationError, validate

    objects = kubernetes_objects(overlay)
    assert set(objects) == {"ConfigMap", "Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget"}
    for each in objects.values():
        validate(each, kubernetes, strict=True)
    objects["Deployment"]["spec"]["template"]["spec"]["enableServiceLink"] = False
    with pytest.raises(ValidationError):
        validate(objects["Deployment"], kubernetes, strict=True)


@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_the_manifests_refer_to_each_other_and_lock_the_pod_down(overlay):
    objects = kubernetes_objects(overlay)
    template = objects["Deployment"]["spec"]["template"]
    pod, labels = template["spec"], template["metadata"]["labels"]
    (container,) = pod["containers"]
    assert objects["Service"]["spec"]["selector"] == labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert (
        objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"]
        == objects["Deployment"]["metadata"]["name"]
    )
    assert container["envFrom"][0]["configMapRef"]["name"] == objects["ConfigMap"]["metadata"]["name"]
    assert (pod["securityContext"]["runAsNonRoot"], pod["enableServiceLinks"]) == (True, False)
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (overlay == "gpu")
    assert container["image"].endswith("-cuda") == (overlay == "gpu")
