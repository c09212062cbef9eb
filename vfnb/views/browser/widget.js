/** The module of the widget that is never displayed. It only leaves its model where a panel's view looks for it. */

export default {
  /** @param {{model: import("./panel.js").Model}} context */
  initialize({ model }) {
    const key = model.get("key");
    // Only the model itself, and not the wrapper that is given here, knows whether its kernel is still there.
    model.widget_manager.get_model(key).then((whole) => {
      globalThis.vfnbModels ??= new Map();
      globalThis.vfnbModels.set(key, whole);
      dispatchEvent(new Event("vfnb-model"));
    });
  },
};
