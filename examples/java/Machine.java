// A simulator that requests each action from /step. It has no dependencies: start the service with
// `monteq serve`, then run `java examples/java/Machine.java` (Java 17 or later).

import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.Random;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

public class Machine {
    static final String URL = System.getenv().getOrDefault("MONTEQ_URL", "http://127.0.0.1:8000");
    static final String API_KEY = System.getenv("MONTEQ_API_KEY");
    static final HttpClient HTTP = HttpClient.newHttpClient();

    public static void main(String[] arguments) throws Exception {
        postJson("/mdps", """
            {"name": "press", "gamma": 0.95, "actions": {"labels": ["run", "service"]},
             "states": {"dimensions": [{"name": "wear", "low": 0, "high": 1, "bins": 5}]}}""");
        postJson("/learners", "{\"name\": \"press\", \"mdp\": \"press\"}");

        // A continuing task: the service stores the steps and learns from them as they arrive.
        Random random = new Random(0);
        double wear = 0;
        String stepResponse = postJson("/learners/press/step", "{\"state\": [0]}");
        for (int remaining = 1500; remaining > 0; remaining--) {
            double profit, hours;
            if (getStringField(stepResponse, "action").equals("service")) {
                profit = -8;
                hours = 2;
                wear = 0;
            } else {
                profit = 10 - 15 * wear; // a worn press makes scrap
                hours = 1;
                wear = Math.min(wear + 0.2 * random.nextDouble(), 1);
            }
            stepResponse = postJson("/learners/press/step", """
                {"trail": "%s", "reward": %s, "duration": %s, "state": [%s], "truncated": %s}"""
                .formatted(getStringField(stepResponse, "trail"), profit, hours, wear, remaining == 1));
        }

        for (double level : new double[] {0.1, 0.3, 0.5, 0.7}) {
            String actResponse = postJson("/learners/press/act", "{\"states\": [[" + level + "]]}");
            System.out.println("wear " + level + ": " + getStringField(actResponse, "actions"));
        }
    }

    /** Posts JSON, with retries. Retrying is safe, since a repeated step is counted once. */
    static String postJson(String path, String json) throws IOException, InterruptedException {
        HttpRequest.Builder request = HttpRequest.newBuilder(URI.create(URL + "/v1" + path))
            .header("Content-Type", "application/json")
            .POST(HttpRequest.BodyPublishers.ofString(json));
        if (API_KEY != null) request.header("Authorization", "Bearer " + API_KEY);
        for (int attempt = 1; ; attempt++) {
            HttpResponse<String> response = null;
            try {
                response = HTTP.send(request.build(), HttpResponse.BodyHandlers.ofString());
            } catch (IOException error) {
                if (attempt == 10) throw error;
            }
            if (response != null) {
                int status = response.statusCode();
                if (status < 300) return response.body();
                if (attempt == 10 || (status != 429 && status != 503)) throw new IOException(response.body());
            }
            Thread.sleep(1000);
        }
    }

    /** Returns the first string in the field `name`, which is all the JSON parsing needed here. */
    static String getStringField(String json, String name) {
        Matcher matcher = Pattern.compile("\"" + name + "\":\\[?\"([^\"]*)\"").matcher(json);
        return matcher.find() ? matcher.group(1) : "no data";
    }
}
