// HTML in which a click on an element with `data-choice` sets the widget's value.

export default {
  render({ model, el }) {
    const draw = () => (el.innerHTML = model.get("html"));
    el.addEventListener("click", (event) => {
      const chosen = event.target.closest("[data-choice]");
      if (!chosen) return;
      model.set("value", chosen.dataset.choice);
      model.save_changes();
    });
    model.on("change:html", draw);
    draw();
  },
};
