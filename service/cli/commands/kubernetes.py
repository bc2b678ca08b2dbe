"""`clew kubernetes`."""

import sys
from pathlib import Path
from typing import Annotated

from ...client import AsyncClient, Client
from ..output import format_count, print_lines
from ..parameters import Option


def run_kubernetes_controller(
    client: Client,
    kubeconfig: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Defaults to KUBECONFIG, the service account, or ~/.kube/config.",
        ),
    ] = None,
    kube_context: Annotated[
        str | None,
        Option("--context", metavar="NAME", help="The kubeconfig's context to use."),
    ] = None,
    scheduler_name: Annotated[
        str, Option(metavar="NAME", help="Schedule the pods with this schedulerName.")
    ] = "clew",
    partition: Annotated[
        str, Option(metavar="NAME", help="The partition for the cluster's nodes and pods.")
    ] = "default",
    trust_user_info: Annotated[
        bool,
        Option(
            "--trust-user-info",
            help="Trust a pod's user.info annotation. Only for a cluster whose admission "
            "webhook sets it.",
        ),
    ] = False,
    service_account: Annotated[
        Path, Option(metavar="DIR", help="Directory of the pod's token and ca.crt.")
    ] = Path("/var/run/secrets/kubernetes.io/serviceaccount"),
) -> None:
    """Schedule the pods of a Kubernetes cluster."""
    from ...common.log_config import start_logging
    from ...kubernetes.controller import Controller
    from ...kubernetes.credentials import find_credentials
    from ...kubernetes.kube_client import KubeClient
    from ...kubernetes.settings import ControllerSettings
    from ..daemon import run_until_stopped

    credentials = find_credentials(kubeconfig, kube_context, service_account)
    settings = ControllerSettings(scheduler_name, partition.lower(), trust_user_info)
    login, retry_for = client.session.login, client.session.retry_for

    async def run_controller() -> None:
        clew = AsyncClient(login.urls, login.token, ca=login.ca, retry_for=retry_for)
        async with clew, KubeClient(credentials) as api:
            controller = Controller(api, clew, settings)

            def print_startup_message() -> None:
                nodes = format_count(len(controller.kube_cache.nodes), "node")
                print_lines(f"Scheduling pods for {scheduler_name!r} on {nodes} at {api.server}")
                sys.stdout.flush()

            await controller.run(print_startup_message)

    start_logging("text", filter(None, [login.token]))
    run_until_stopped(run_controller)
