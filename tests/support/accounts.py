"""Steps that the tests of keys and usage share."""

ADMIN = {"admin_key": "root"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def add_key(cluster, name, **limits):
    response = await cluster.http.post("/api/keys", json={"name": name, **limits})
    assert response.status_code == 200, response.text
    return response.json()["key"]


async def status_of(cluster, *keys, path="/v1/models"):
    return [(await cluster.http.get(path, headers=bearer(key))).status_code for key in keys]
