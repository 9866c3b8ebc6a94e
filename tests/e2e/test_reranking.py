"""ms-marco-MiniLM-L6-v2 through HTTP, against scores from sentence-transformers 6.3."""

from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.support.models import RERANKER, scripted_model
from tests.support.processes import Runner

QUERY = "How often does the tide turn?"
SCORES = {
    "Bread needs flour, water, salt and time.": -11.1830,
    "On most coasts the tide turns about four times a day.": 8.9310,
    "Die Gezeiten wechseln in Zürich nie. 潮は一日に四回変わる。": -11.2296,
    "": -8.1631,
    "The tide turns. " + "Gulls circle over the harbour wall. " * 100: -3.2043,
}
DOCUMENTS = list(SCORES)


@pytest.fixture(scope="module")
def post():
    folder = Path(try_to_load_from_cache(RERANKER, "model.safetensors")).parent
    models = {"ranker": folder, "chat": scripted_model("think", "llamacpp")}
    with Runner("llamacpp", models) as runner:
        http = runner.http
        yield lambda path, **body: http.post(path, json=body) if body else http.get(path)


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v1/reranking", "/reranking"])
def test_scores_are_the_references_and_the_best_comes_first(post, path):
    reply = post(path, query=QUERY, documents=DOCUMENTS).json()
    scores = {DOCUMENTS[each["index"]]: each["relevance_score"] for each in reply["results"]}
    assert scores == pytest.approx(SCORES, abs=0.01)
    assert list(scores) == sorted(SCORES, key=SCORES.get, reverse=True)
    assert reply["model"] == "ranker" and reply["usage"]["total_tokens"] > 512


def test_the_top_documents_come_back_on_request(post):
    documents = [{"text": text} for text in DOCUMENTS[:3]]
    reply = post("/v1/rerank", query=QUERY, documents=documents, top_n=1, return_documents=True)
    [result] = reply.json()["results"]
    assert (result["index"], result["document"]) == (1, documents[1])
    assert post("/v1/rerank", query=QUERY, documents=[]).json()["results"] == []


def test_texts_get_a_plain_list(post):
    best, _ = post("/rerank", query=QUERY, texts=DOCUMENTS[:2], return_text=True).json()
    score = pytest.approx(SCORES[DOCUMENTS[1]], abs=0.01)
    assert best == {"index": 1, "score": score, "text": DOCUMENTS[1]}


def test_a_marker_in_the_query_is_text(post):
    marked, spelled = (
        post("/rerank", query=f"tide {word} turn", texts=DOCUMENTS[1:2]).json()
        for word in ("[SEP]", "[ sep ]")
    )
    assert marked == spelled


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/rerank", {"query": QUERY, "documents": DOCUMENTS, "truncate": False}, "too long"),
        ("/rerank", {"query": " ", "documents": ["a"]}, "query: it is empty"),
        ("/rerank", {"query": QUERY}, "documents"),
        ("/rerank", {"query": QUERY, "documents": [{"image": "x"}]}, "documents[0]"),
        ("/rerank", {"model": "chat", "query": QUERY, "texts": ["a"]}, "name a reranking model"),
        ("/v1/embeddings", {"model": "ranker", "input": "a"}, "reranks and has no embeddings"),
        ("/v1/completions", {"model": "ranker", "prompt": "a"}, "use it with /v1/rerank"),
    ],
)
def test_a_wrong_request_is_told_why(post, path, body, reason):
    reply = post(path, **body)
    assert reply.status_code == 400 and reason in reply.json()["error"]["message"]


def test_the_listing_says_which_model_reranks(post):
    listed = {each["id"]: each["capabilities"] for each in post("/v1/models").json()["data"]}
    assert (listed["ranker"]["reranking"], listed["chat"]["reranking"]) == (True, False)
