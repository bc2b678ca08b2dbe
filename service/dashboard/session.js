// Sign-in. A secret is passed in the URL fragment, which is never sent to a server or proxy.

import { ApiError, sendRequest, tokenStore } from "./api.js";
import { h } from "./dom.js";

/** If the URL has #ticket=… or #token=…, remove the secret from it and sign in. */
export async function signInByLink() {
  const [, kind, secret] = location.hash.match(/^#(ticket|token)=(.*)$/) ?? [];
  if (!kind) return;
  history.replaceState(null, "", "#/overview");
  if (kind === "token") return signIn(decodeURIComponent(secret));
  const redeemed = await sendRequest("POST", "v1/tickets/redeem", { body: { ticket: secret } });
  tokenStore.set(redeemed.token);
}

async function signIn(secret) {
  if (!/^[!-~]+$/.test(secret)) throw new ApiError(401, "that is not a token");
  const { role } = await sendRequest("GET", "v1/whoami", { secret });
  if (role === "node") throw new ApiError(403, "a node's token may not read the cluster");
  tokenStore.set(secret);
}

export function createSignInForm(errorMessage, onSignedIn) {
  const input = h("input", { id: "secret", type: "password", required: true, autocomplete: "off" });
  const notice = h("p.problem", { role: "alert" }, errorMessage);
  function onsubmit(event) {
    event.preventDefault();
    signIn(input.value.trim()).then(onSignedIn, (error) => (notice.textContent = error.message));
  }
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in to Clew"),
    h("p", "This opens the dashboard signed in:"),
    h("code", "clew dashboard"),
    h("label", { for: "secret" }, "Or paste a token"),
    input,
    notice,
    h("button.primary", "Sign in"),
  );
}
