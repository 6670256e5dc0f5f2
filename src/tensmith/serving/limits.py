"""What the server takes. Past these it answers at once, with a 4xx."""

MOST_BODY_BYTES = 64 << 20
MOST_JSON_BYTES = 16 << 20  # Parsed, it may take twenty times that.
MOST_HELD_BYTES = 512 << 20  # of the bodies of all requests in progress
MOST_REQUESTS = 1024  # in progress
MOST_QUEUED = 256  # of those, for one model
MOST_INPUTS = 2048  # texts, passages or images in a request
MOST_CHARACTERS = 1 << 21  # of a chat, a prompt or a query, and of a schema
MOST_DEPTH = 64  # of their JSON
MOST_CHOICES = 16  # replies in a request
MOST_STOPS, MOST_STOP_CHARACTERS = 16, 256
MOST_TOP_LOGPROBS = 20
MOST_TOOLS = 128
MOST_AUDIO_SECONDS = 4 * 3600
BODY_SECONDS = 60  # that a body may take to arrive, and a second more for each
BODY_BYTES_PER_SECOND = 64 << 10
SHUTDOWN_SECONDS = 600  # for the requests in progress to finish
