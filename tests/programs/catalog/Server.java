import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.WebSocket;
import java.util.*;
import java.util.concurrent.*;
import org.eclipse.jetty.websocket.api.*;
import org.eclipse.jetty.websocket.server.WebSocketHandler;
import org.eclipse.jetty.websocket.servlet.WebSocketServletFactory;

public class Server extends WebSocketAdapter {
    static final List<Long> entries = new ArrayList<>();
    static final Set<Server> clients = ConcurrentHashMap.newKeySet();
    static volatile Caller caller;

    public static void main(String[] arguments) throws Exception {
        var jetty = new org.eclipse.jetty.server.Server(Integer.parseInt(System.getenv("PORT")));
        jetty.setHandler(new WebSocketHandler() {
            @Override
            public void configure(WebSocketServletFactory factory) {
                factory.register(Server.class);
            }
        });
        jetty.start();
    }

    @Override
    public void onWebSocketConnect(Session session) {
        super.onWebSocketConnect(session);
        clients.add(this);
    }

    @Override
    public void onWebSocketClose(int code, String reason) {
        clients.remove(this);
    }

    @Override
    public void onWebSocketText(String text) {
        var words = text.split(" ");
        Object answer = switch (words[0]) {
            case "append" -> append(Long.parseLong(words[1]));
            case "entries" -> entries(Integer.parseInt(words[1]));
            case "clients" -> clients.size();
            case "dial" -> (caller = new Caller(URI.create(words[1]))) != null;
            default -> caller.call();
        };
        getRemote().sendStringByFuture(answer.toString());
    }

    static synchronized long append(long number) {
        entries.add(number);
        return number;
    }

    static synchronized List<Long> entries(int start) {
        return entries.stream().skip(start).toList();
    }
}

/** Keeps a WebSocket to an echo server, and opens another when it closes. */
class Caller implements WebSocket.Listener {
    private final HttpClient client = HttpClient.newHttpClient();
    private final URI url;
    private volatile WebSocket socket;
    private volatile CompletableFuture<Boolean> answer = new CompletableFuture<>();

    Caller(URI url) {
        this.url = url;
        dial();
    }

    boolean call() {
        var mine = answer = new CompletableFuture<>();
        var open = socket;
        return open != null && open.sendText("hello", true).thenCompose(sent -> mine).exceptionally(error -> false).join();
    }

    @Override
    public void onOpen(WebSocket opened) {
        socket = opened;
        opened.request(Long.MAX_VALUE);
    }

    @Override
    public CompletionStage<?> onText(WebSocket from, CharSequence text, boolean last) {
        answer.complete("hello".contentEquals(text));
        return null;
    }

    @Override
    public CompletionStage<?> onClose(WebSocket closed, int code, String reason) {
        closed.abort();
        return dialLater();
    }

    @Override
    public void onError(WebSocket broken, Throwable error) {
        dialLater();
    }

    private void dial() {
        client.newWebSocketBuilder().buildAsync(url, this).exceptionally(error -> dialLater());
    }

    private <Nothing> Nothing dialLater() {
        socket = null;
        answer.complete(false);
        CompletableFuture.delayedExecutor(100, TimeUnit.MILLISECONDS).execute(this::dial);
        return null;
    }
}
