// Dragging with a mouse, pen or finger. The browser's own drag and drop does not work by touch.

const THRESHOLD = 6; // pixels: any less is a click

/** Lets `[data-drag]` elements in `root` be dropped on `[data-drop]` ones, and calls `dropped(item, target)`. */
export function enableDrag(root, onDrop) {
  // The click that ends a drag is not a choice.
  let dragged = false;
  addEventListener("pointerdown", () => (dragged = false));
  addEventListener("click", (click) => dragged && click.detail && click.stopPropagation(), true);

  root.addEventListener("pointerdown", (down) => {
    const handle = down.target.closest("[data-drag]");
    if (!handle || down.button !== 0) return;
    const item = Number(handle.dataset.drag);
    const controller = new AbortController();
    let preview = null;
    let target = null;

    function move(event) {
      if (!preview) {
        if (Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) < THRESHOLD) return;
        preview = Object.assign(document.createElement("span"), { className: "chip ghost", textContent: item + 1 });
        root.append(preview);
        root.classList.add("dragging");
      }
      preview.style.translate = `${event.clientX}px ${event.clientY}px`;
      target?.classList.remove("over");
      target = document.elementFromPoint(event.clientX, event.clientY)?.closest("[data-drop]");
      target?.classList.add("over");
    }

    function end(event) {
      controller.abort();
      if (!preview) return;
      preview.remove();
      root.classList.remove("dragging");
      target?.classList.remove("over");
      dragged = true;
      if (target && event.type === "pointerup") onDrop(item, target);
    }

    const options = { signal: controller.signal };
    addEventListener("pointermove", move, options);
    addEventListener("pointerup", end, options);
    addEventListener("pointercancel", end, options);
  });
}
