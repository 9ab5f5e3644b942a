// Keeps JupyterLab's shortcuts out of the explorer, and lets a double click press a button only once.
// It also tells the kernel when the first screen is up.

export default {
  async render({ model, el }) {
    while (!el.closest(".lab-explorer")) await new Promise(requestAnimationFrame);
    const explorer = el.closest(".lab-explorer");
    // The notebook's keys are bound to whatever has the focus, so that very element must opt out.
    explorer.addEventListener("focusin", (event) => event.target.setAttribute("data-lm-suppress-shortcuts", "true"));
    const once = (event) => event.detail > 1 && event.target.closest("button") && event.stopPropagation();
    explorer.addEventListener("click", once, { capture: true });
    setTimeout(() => model.send("shown"), 300);
  },
};
