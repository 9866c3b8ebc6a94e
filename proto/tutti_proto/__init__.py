"""The messages and the gRPC service that join coordinators and nodes."""
