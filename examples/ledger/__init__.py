"""A small ledger service: `api` is shared by both ends, and `service` is the server.

From `examples/`, with the `typed` extra:

    export LEDGER_TOKEN=choose-one
    python -m server_stub 127.0.0.1:7400 --app ledger.service:create_server
    python -m ledger 127.0.0.1:7400

Or, with the `gunicorn` extra, and one worker because the accounts are in its memory:

    gunicorn -k server_stub.gunicorn.TrioWorker -b 127.0.0.1:7400 ledger.service:create_server

`python -m pytest ledger` runs its tests.
"""
