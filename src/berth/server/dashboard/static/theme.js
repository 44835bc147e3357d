// Light or dark: as the system is, unless the user has chosen.

const KEY = "berth.theme";

export const THEMES = { system: "System theme", light: "Light theme", dark: "Dark theme" };

export function theme() {
  return localStorage.getItem(KEY) ?? "system";
}

export function chooseTheme(name) {
  localStorage.setItem(KEY, name);
  applyTheme();
}

export function applyTheme() {
  document.documentElement.dataset.theme = theme();
}
