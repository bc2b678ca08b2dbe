// A one-line message for each event type.

import { formatResources } from "./format.js";

const formatNodeSuffix = (event) => (event.node ? ` on ${event.node}` : "");
const formatPreemptor = (event) =>
  event.by ? `for ${event.by}` : "to enforce its queue's maximum";
const formatMessageSuffix = (event) => (event.message ? `: ${event.message}` : "");
const formatExitCode = (event) => (event.exit_code ? ` with exit code ${event.exit_code}` : "");

function formatRegistration({ node, capacity, taints }) {
  const findTaint = (key) => taints.find((taint) => taint.key === key);
  if (findTaint("clew/agent-away")) return `The agent of ${node} is disconnected`;
  const problem = findTaint("clew/node-problem");
  if (problem) return `${node} cannot start containers: ${problem.value}`;
  return `${node} registered with ${formatResources(capacity)}`;
}

const EVENT_FORMATTERS = {
  "service.started": (e) => `The service started, version ${e.version}`,
  "service.paused": () => "The service paused, because its log was restored",
  "service.resumed": (e) => `${e.cause.name} resumed the service`,
  "clock.stepped": () => "The service's clock was stepped",
  "config.changed": (e) => `${e.cause.name} applied a queue file`,
  "token.created": (e) => `${e.user} got a token as ${e.role}`,
  "token.revoked": (e) => `${e.id} was revoked`,
  "queue.created": (e) => `A placement rule created ${e.queue}`,
  "queue.removed": (e) => `${e.queue} was removed, because it is empty`,
  "queue.exceeded": (e) => `${e.queue} is over its maximum`,
  "queue.restored": (e) => `${e.queue} is no longer subject to quota preemption`,
  "node.registered": formatRegistration,
  "node.drained": (e) => `${e.node} was drained${formatMessageSuffix(e)}`,
  "node.undrained": (e) => `${e.node} was undrained`,
  "node.lost": (e) => `${e.node} was lost`,
  "node.removed": (e) => `${e.node} was removed`,
  "node.device_changed": (e) =>
    `GPU ${e.device}${formatNodeSuffix(e)} is ${e.healthy ? "" : "un"}healthy`,
  "foreign.added": (e) =>
    `Foreign allocation ${e.key} holds ${formatResources(e.resources)}${formatNodeSuffix(e)}`,
  "foreign.resized": (e) =>
    `Foreign allocation ${e.key} now holds ${formatResources(e.resources)}${formatNodeSuffix(e)}`,
  "foreign.removed": (e) => `Foreign allocation ${e.key} left ${e.node}`,
  "application.submitted": (e) => `${e.user} submitted ${e.name ?? e.application} to ${e.queue}`,
  "application.rejected": (e) => `A submission by ${e.user} was rejected${formatMessageSuffix(e)}`,
  "application.moved": (e) => `${e.application} moved to ${e.queue}`,
  "application.renewed": (e) => `${e.application} renewed its lease`,
  "application.stopping": (e) => `${e.application} is stopping: ${e.state}`,
  "application.ended": (e) => `${e.application} ended: ${e.state}`,
  "application.corrected": (e) =>
    `${e.application} was corrected${e.state ? `, and ended: ${e.state}` : ""}`,
  "request.waiting": (e) => `${e.container} waits: ${e.reason.replaceAll("_", " ")}`,
  "container.requested": (e) => `${e.container} requested ${formatResources(e.resources)}`,
  "container.reserved": (e) => `${e.container} got a reservation${formatNodeSuffix(e)}`,
  "container.unreserved": (e) => `${e.container} released its reservation${formatNodeSuffix(e)}`,
  "container.allocated": (e) => `${e.container} was placed${formatNodeSuffix(e)}`,
  "container.deallocated": (e) =>
    `${e.container} never started${formatNodeSuffix(e)}, and was requeued`,
  "container.adopted": (e) => `${e.container} was adopted${formatNodeSuffix(e)}`,
  "container.resized": (e) =>
    `${e.container} now holds ${formatResources(e.resources)}${formatNodeSuffix(e)}`,
  "container.started": (e) => `${e.container} started${formatNodeSuffix(e)}`,
  "container.preempting": (e) => `${e.container} got an eviction notice ${formatPreemptor(e)}`,
  "container.spared": (e) => `${e.container} had its eviction cancelled`,
  "container.stopping": (e) => `${e.container} is stopping: ${e.reason}`,
  "container.preempted": (e) => `${e.container} was preempted ${formatPreemptor(e)}`,
  "container.released": (e) =>
    `${e.container} ended: ${e.reason}${formatExitCode(e)}${formatMessageSuffix(e)}`,
  "container.lost": (e) => `${e.container} was lost${formatNodeSuffix(e)}${formatMessageSuffix(e)}`,
  "container.corrected": (e) =>
    e.reason
      ? `${e.container} was not lost, but ended: ${e.reason}${formatExitCode(e)}${formatMessageSuffix(e)}`
      : `The run time of ${e.container} was corrected`,
  "preemption.observed": (e) => `${e.container} would have been preempted ${formatPreemptor(e)}`,
};

export const EVENT_TYPES = Object.keys(EVENT_FORMATTERS);

export const formatEvent = (event) => EVENT_FORMATTERS[event.type]?.(event) ?? event.type;
