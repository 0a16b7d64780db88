// Typing a message, and keeping the newest text in view.

// Enter submits the textarea's form and Shift+Enter starts a line. On a touch screen Enter starts a line.
// The form's button is disabled until now: without the page's script it would reload the page and lose the text.
export function submitOnEnter(textarea) {
  textarea.form.querySelector("button:not([type=button])").disabled = false;
  textarea.addEventListener("keydown", (event) => {
    // Safari ends a composition before its Enter arrives, and marks that Enter with code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

// Grows the textarea with its text, up to its max-height. Returns a function to call after setting its value.
export function growWithText(textarea) {
  const resizeTextarea = () => {
    textarea.style.height = "auto";
    textarea.style.height = `${textarea.scrollHeight + textarea.offsetHeight - textarea.clientHeight}px`;
  };
  textarea.addEventListener("input", resizeTextarea);
  resizeTextarea();
  return resizeTextarea;
}

// Follows growing `content` only while the reader is at the bottom. Returns a function that goes there.
export function followBottom(scroller, content, onChange = () => {}) {
  let isFollowing = true;
  let top = 0;
  const scrollToBottom = () => {
    isFollowing = true;
    scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
    onChange(true);
  };
  const updateFollowing = () => {
    if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8) isFollowing = true;
    else if (scroller.scrollTop < top) isFollowing = false;
    top = scroller.scrollTop;
    onChange(isFollowing);
  };
  scroller.addEventListener("scroll", updateFollowing, { passive: true });
  const observer = new ResizeObserver(() => {
    updateFollowing(); // the reader may have scrolled in this very frame
    if (isFollowing) scrollToBottom();
  });
  observer.observe(content);
  observer.observe(scroller);
  return scrollToBottom;
}

// Names one request, so that the server carries it out once however often it arrives. randomUUID needs HTTPS.
export const createRequestKey = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
