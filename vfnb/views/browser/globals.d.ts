/** The model of each panel's widget, by the panel's key. */
declare var vfnbModels: Map<string, import("./panel.js").Model> | undefined;
