"""The OpenAPI component name of each type, which client generators use as a class name."""

import re
from typing import Any

from ...events import specs
from ..wire import audit_responses, maintenance, output, requests, responses, tickets

# A type that is not listed is published under its class name.
_COMPONENT_NAMES: dict[type, str] = {
    audit_responses.AttemptInfo: "Attempt",
    audit_responses.ObjectChange: "Change",
    audit_responses.ConfigChange: "ConfigChange",
    audit_responses.DryRunExplanation: "DryRunExplanation",
    audit_responses.Explanation: "Explanation",
    audit_responses.GpuAllocationInfo: "Holder",
    audit_responses.TimelineAnnotation: "Mark",
    audit_responses.CompetitorUsage: "Rival",
    audit_responses.StarvationReport: "Starvation",
    audit_responses.StateReport: "State",
    audit_responses.StateDiff: "StateDiff",
    audit_responses.ExplanationStep: "Step",
    audit_responses.PreemptorInfo: "Taker",
    audit_responses.ResourceTimeline: "Timeline",
    audit_responses.UsageReport: "Usage",
    audit_responses.UsageRow: "UsageRow",
    audit_responses.WaitPercentiles: "Waits",
    maintenance.ArchiveResult: "Archival",
    output.OutputExcerpt: "Excerpt",
    output.OutputSpec: "OutputSpec",
    output.OutputChunk: "Piece",
    responses.AdoptedContainer: "Adopted",
    responses.ApplicationInfo: "ApplicationInfo",
    responses.ClusterInfo: "ClusterInfo",
    responses.ContainerInfo: "ContainerInfo",
    responses.DeviceInfo: "DeviceInfo",
    responses.EmptyResponse: "Done",
    responses.ForeignInfo: "ForeignInfo",
    responses.HealthStatus: "Health",
    responses.Identity: "Identity",
    responses.Items: "Items",
    responses.InvalidAllocation: "Misfit",
    responses.NodeInfo: "NodeInfo",
    responses.Page: "Page",
    responses.PartitionInfo: "PartitionInfo",
    responses.Problem: "Problem",
    responses.QueueInfo: "QueueInfo",
    responses.TokenInfo: "TokenInfo",
    requests.AdoptionSpec: "AdoptionSpec",
    requests.ApplicationSpec: "ApplicationSpec",
    requests.ConfigEffect: "ConfigEffect",
    requests.DeviceSpec: "DeviceSpec",
    requests.DryRun: "DryRun",
    requests.LimitExcess: "Excess",
    requests.DryRunPlacement: "Forecast",
    requests.ForeignReport: "ForeignReport",
    requests.ForeignSpec: "ForeignSpec",
    requests.IssuedToken: "IssuedToken",
    requests.MoveSpec: "MoveSpec",
    requests.NodeSpec: "NodeSpec",
    requests.ReasonInfo: "Reason",
    requests.ReleaseSpec: "ReleaseSpec",
    requests.RequestSpec: "RequestSpec",
    requests.RequestedContainers: "Requested",
    requests.StartSpec: "StartSpec",
    requests.Submission: "Submission",
    requests.TokenSpec: "TokenSpec",
    specs.Requirement: "Requirement",
    specs.Taint: "Taint",
    specs.Toleration: "Toleration",
    tickets.RedeemedTicket: "Redeemed",
    tickets.LoginTicket: "Ticket",
    tickets.TicketSpec: "TicketSpec",
}
_NAMES_BY_CLASS_NAME = {cls.__name__: name for cls, name in _COMPONENT_NAMES.items()}


def to_component_name(generated_name: str) -> str:
    """Replace each class name in a name that msgspec generated, such as `Page_NodeInfo_`."""
    return re.sub(
        r"[A-Za-z0-9]+", lambda match: _NAMES_BY_CLASS_NAME.get(match[0], match[0]), generated_name
    )


def rename_references(schema: Any) -> Any:
    """Return a copy of a JSON schema with component names in each `$ref` and `title`."""
    if isinstance(schema, list):
        return [rename_references(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        keyword: to_component_name(value)
        if keyword in ("$ref", "title") and isinstance(value, str)
        else rename_references(value)
        for keyword, value in schema.items()
    }
