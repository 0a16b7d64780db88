// The page's end of webapp/replies/sockets.py. It reconnects, asks again what went unanswered, and mends replies.
import { applyPatches } from "./markdown.js";

const SIGNED_OUT = 4401;
const PING_AFTER_MS = 5000; // then a ping: a slow model is silent too, but only a lost connection gives no answer
const TIMEOUT_MS = 20000;

// Events: "online", "offline" (detail.signedOut), and "notice" (detail is a frame that answers nothing).
export class ReplySocket extends EventTarget {
  #url;
  #socket;
  #lastFrameAt = Date.now();
  #failures = 0;
  #retryTimer;
  #lastId = 0;
  #pendingRequests = new Map();
  #subscriptions = new Map();

  constructor(path) {
    super();
    this.#url = location.origin.replace("http", "ws") + path;
    this.#connect();
    setInterval(() => this.#checkConnection(), PING_AFTER_MS);
    addEventListener("online", () => this.#connect());
    addEventListener("offline", () => this.#handleDisconnect());
    document.addEventListener("visibilitychange", () => !this.#socket && this.#connect());
  }

  // Resolves to the answer, or rejects with the server's message. The server may get a request twice.
  call(name, fields = {}) {
    const request = { ...fields, do: name, id: ++this.#lastId };
    this.#send(request);
    return new Promise((resolve, reject) => this.#pendingRequests.set(request.id, { request, resolve, reject }));
  }

  // Fills `element`, a div.markdown, as the reply grows. Resolves to its ending: {status, error, ...}.
  follow(reply, element) {
    const ended = new Promise((resolve) => this.#subscriptions.set(reply, { element, resolve }));
    this.#restart(reply);
    return ended;
  }

  unfollow(reply) {
    if (this.#subscriptions.delete(reply)) this.#send({ do: "unfollow", reply });
  }

  stop(reply) {
    return this.call("stop", { reply });
  }

  #send(request) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(request));
  }

  #connect() {
    this.#closeSocket();
    this.#lastFrameAt = Date.now();
    this.#socket = Object.assign(new WebSocket(this.#url), {
      onopen: () => this.#handleOpen(),
      onmessage: ({ data }) => this.#receive(JSON.parse(data)),
      onclose: ({ code }) => this.#handleDisconnect(code === SIGNED_OUT),
    });
  }

  #closeSocket() {
    clearTimeout(this.#retryTimer);
    if (this.#socket) Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#socket = null;
  }

  #handleOpen() {
    this.#failures = 0;
    for (const { request } of this.#pendingRequests.values()) this.#send(request);
    for (const reply of this.#subscriptions.keys()) this.#restart(reply);
    this.dispatchEvent(new Event("online"));
  }

  #handleDisconnect(signedOut = false) {
    this.#closeSocket();
    const delayMs = Math.min(250 * 2 ** this.#failures++, 5000) * (0.5 + Math.random());
    this.#retryTimer = setTimeout(() => this.#connect(), delayMs);
    this.dispatchEvent(new CustomEvent("offline", { detail: { signedOut } }));
  }

  #checkConnection() {
    const idleMs = Date.now() - this.#lastFrameAt;
    // A hidden tab's timers run once a minute, which says nothing about the connection.
    if (this.#socket && idleMs > TIMEOUT_MS && !document.hidden) this.#handleDisconnect();
    else if (idleMs > PING_AFTER_MS) this.#send({ do: "ping" });
  }

  #restart(reply) {
    const subscription = this.#subscriptions.get(reply);
    if (subscription) this.#send({ do: "follow", reply, id: Object.assign(subscription, { next: 0, id: ++this.#lastId }).id });
  }

  // A request to follow is answered only when it fails.
  #handleFollowError({ id, error, code }) {
    const [reply] = [...this.#subscriptions].find(([, subscription]) => subscription.id === id) ?? [];
    if (code === "not_found") this.#applyFrame({ reply, n: 0, patches: [], ending: { status: "deleted", error } });
    else setTimeout(() => this.#restart(reply), 2000);
  }

  #receive(frame) {
    this.#lastFrameAt = Date.now();
    if ("reply" in frame && "patches" in frame) return this.#applyFrame(frame);
    if (!("id" in frame)) return this.dispatchEvent(new CustomEvent("notice", { detail: frame }));
    const pending = this.#pendingRequests.get(frame.id);
    this.#pendingRequests.delete(frame.id);
    if (frame.error && pending) pending.reject(new Error(frame.error));
    else if (frame.error) this.#handleFollowError(frame);
    else pending?.resolve(frame);
  }

  #applyFrame({ reply, n, patches, ending }) {
    const subscription = this.#subscriptions.get(reply);
    if (!subscription || (n && !subscription.next)) return; // left over from before a restart
    if (n && n !== subscription.next) return this.#restart(reply);
    subscription.next = n + 1;
    applyPatches(subscription.element, patches);
    if (ending) {
      this.#subscriptions.delete(reply);
      subscription.resolve(ending);
    }
  }
}
