// Tails the output of a container.

import { sendRequest } from "../api.js";
import { h, setChildren } from "../dom.js";

const MAX_TAIL_BYTES = 200_000;
const MAX_READS_PER_REFRESH = 2;
// Color and cursor sequences, which apply only to a terminal.
const ANSI_ESCAPES = /\x1b\[[0-9;?]*[ -/]*[@-~]/g;

export class OutputViewer {
  #text = h("pre.output", { tabindex: 0, "aria-label": "Output", hidden: true });
  #note = h("p.note");
  element = h("div", this.#text, this.#note);
  #tail = null;

  /** Fetch and show new output. `container` is the API's `ContainerInfo`. */
  async refreshOutput(container) {
    if (this.#tail?.id !== container.id) {
      this.#tail = {
        id: container.id,
        next: -MAX_TAIL_BYTES,
        text: "",
        decoder: new TextDecoder(),
      };
    }
    const tail = this.#tail;
    for (
      let readCount = 0;
      container.command && !tail.isComplete && readCount < MAX_READS_PER_REFRESH;
      readCount++
    ) {
      if (!(await readNextExcerpt(tail))) break;
    }
    const textElement = this.#text;
    const isAtEnd =
      textElement.scrollTop + textElement.clientHeight >= textElement.scrollHeight - 4;
    textElement.hidden = !tail.text;
    setChildren(textElement, tail.text.replace(ANSI_ESCAPES, ""));
    if (isAtEnd) textElement.scrollTop = textElement.scrollHeight;
    setChildren(this.#note, formatNote(container, tail));
  }
}

/** Append the next excerpt to `tail`, and return whether it had any output. */
async function readNextExcerpt(tail) {
  const body = { offsets: { [tail.id]: tail.next } };
  const [excerpt] = (await sendRequest("POST", "v1/containers/logs", { body })).items;
  if (!excerpt) return false;
  if (tail.next < 0 && excerpt.pieces) tail.text = "";
  for (const { data } of excerpt.pieces ?? []) {
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    tail.text += tail.decoder.decode(bytes, { stream: true });
  }
  tail.isTruncated ||= excerpt.dropped > 0 || excerpt.written > MAX_TAIL_BYTES;
  tail.text = tail.text.slice(-MAX_TAIL_BYTES);
  Object.assign(tail, {
    // If the job writes faster than it is read, skip to the end of its output.
    next: excerpt.written - excerpt.next > MAX_TAIL_BYTES ? -MAX_TAIL_BYTES : excerpt.next,
    isComplete: excerpt.complete,
    unavailable: excerpt.unavailable,
    isRemoved: excerpt.removed,
  });
  return excerpt.pieces?.length > 0;
}

function formatNote(container, tail) {
  if (!container.command)
    return "It has no command, or its output is for its owner and admins only.";
  if (tail.unavailable) return `Its output is unavailable: ${tail.unavailable}`;
  if (tail.isRemoved) return "Its output has been removed from its node.";
  if (tail.isTruncated)
    return ["Only the end is shown here. For the rest: ", h("code", `clew logs ${container.id}`)];
  return !tail.text && (tail.isComplete ? "It wrote nothing." : "It has written nothing yet.");
}
