import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.security.SecureRandom;

/** Answers each request with a number from a DRBG that was seeded as the program started. */
public class Draw {
    public static void main(String[] arguments) throws Exception {
        var drbg = SecureRandom.getInstance("DRBG");
        drbg.nextLong();
        var server = HttpServer.create(new InetSocketAddress(Integer.parseInt(System.getenv("PORT"))), 0);
        server.createContext("/", exchange -> {
            exchange.sendResponseHeaders(200, 0);
            try (var body = exchange.getResponseBody()) {
                body.write("{\"DRBG\": %d}".formatted(drbg.nextLong()).getBytes());
            }
        });
        server.start();
    }
}
