// The token. It is kept for as long as the tab is open, where only pages of this very host and port can read it.
// Open tabs pass it to a new one, and sign out together.

const KEY = "berth.token";
const channel = new BroadcastChannel(KEY);

export function token() {
  return sessionStorage.getItem(KEY);
}

export function keepToken(value) {
  sessionStorage.setItem(KEY, value);
}

export function forgetToken() {
  sessionStorage.removeItem(KEY);
}

export function signOutEverywhere() {
  forgetToken();
  channel.postMessage({ signedOut: true });
}

/** `changed` is called when another tab has signed this one in or out. */
export function shareToken(changed) {
  channel.onmessage = ({ data }) => {
    if (data.wanted && token()) {
      channel.postMessage({ token: token() });
    } else if (data.token && !token()) {
      keepToken(data.token);
      changed();
    } else if (data.signedOut) {
      forgetToken();
      changed();
    }
  };
  if (!token()) channel.postMessage({ wanted: true });
}
