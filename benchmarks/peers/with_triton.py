"""The tritonserver that PyTriton ships, running this file in its Python backend, without PyTriton's slower proxy."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from benchmarks.peers.computation import PORT, compute

CONFIG = """backend: "python"
input [{name: "logits" data_type: TYPE_FP32 dims: [-1, -1]}, {name: "labels" data_type: TYPE_INT64 dims: [-1]},
       {name: "grad" data_type: TYPE_INT64 dims: [1]}]
output [{name: "loss" data_type: TYPE_FP32 dims: [1]}, {name: "dlogits" data_type: TYPE_FP32 dims: [-1, -1]}]
instance_group [{kind: KIND_CPU count: 1}]
"""


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        import triton_python_backend_utils as backend

        replies = []
        for request in requests:
            given = (
                backend.get_input_tensor_by_name(request, name).as_numpy() for name in ("logits", "labels", "grad")
            )
            answer = compute(next(given), next(given), next(given)[0])
            tensors = [backend.Tensor(name.replace("grad", "dlogits"), each.numpy()) for name, each in answer.items()]
            replies.append(backend.InferenceResponse(tensors))
        return replies


def main(scratch: Path) -> None:
    site = Path(sysconfig.get_path("purelib"))
    home = site / "pytriton/tritonserver"
    backends, model = shutil.copytree(home / "backends", scratch / "backends"), scratch / "models/loss"
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(CONFIG)
    paths = [str(site), str(Path.cwd())]
    source = f"import sys\nsys.path[:0] = {paths}\nfrom {__spec__.name} import TritonPythonModel\n"
    (model / "1/model.py").write_text(source)
    stubs = home / f"python_backend_stubs/{sys.version_info.major}.{sys.version_info.minor}"
    shutil.copy(stubs / "triton_python_backend_stub", backends / "python")
    environment = {
        "PYTHONPATH": str(site),
        "PYTHONHOME": sys.base_prefix,
        "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib:{site}/nvidia_pytriton.libs",
    }
    flags = [f"--model-repository={model.parent}", f"--backend-directory={backends}", f"--http-port={PORT}"]
    flags += [
        "--http-address=127.0.0.1",
        *(f"--allow-{name}=false" for name in ("grpc", "metrics", "sagemaker", "vertex-ai")),
    ]
    os.execve(home / "bin/tritonserver", ["tritonserver", *flags], os.environ | environment)


if __name__ == "__main__":
    main(Path(os.environ["SCRATCH"]))
