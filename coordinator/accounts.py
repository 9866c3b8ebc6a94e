"""Routes that manage named keys, and report what each key has used."""

from starlette.routing import Route

from coordinator.services import Services


def routes(services: Services) -> list[Route]:
    return []
