"""The released commit's client and server interoperate with the working tree's, over loopback."""

import json
import subprocess
from pathlib import Path

import interop_client
import interop_server
import pytest
import trustme

from benchmarks.environments import create_working_tree_environment


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("certificates"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    return directory


@pytest.fixture(scope="module", params=["released client", "released server"])
def environments(request, release_environment):
    working_tree = create_working_tree_environment()
    if request.param == "released client":
        return {"client": release_environment, "server": working_tree}
    return {"client": working_tree, "server": release_environment}


@pytest.fixture(scope="module")
def server_addresses(environments, certificate_directory):
    environment = environments["server"]
    command = [environment.python, interop_server.__file__, certificate_directory]
    with subprocess.Popen(
        command, env=environment.get_variables(), stdout=subprocess.PIPE
    ) as server:
        try:
            output = json.loads(server.stdout.readline())
            assert Path(output["package"]).is_relative_to(environment.import_paths[0])
            yield output["addresses"]
        finally:
            server.kill()


@pytest.mark.parametrize("scenario", interop_client.SCENARIOS)
def test_versions_interoperate(scenario, environments, server_addresses, certificate_directory):
    environment = environments["client"]
    arguments = [scenario, json.dumps(server_addresses), certificate_directory]
    result = subprocess.run(
        [environment.python, interop_client.__file__, *arguments],
        env=environment.get_variables(),
        capture_output=True,
        text=True,
        timeout=interop_client.SCENARIO_TIMEOUT + 30,
    )
    assert result.returncode == 0, result.stderr
    assert Path(result.stdout.strip()).is_relative_to(environment.import_paths[0])
