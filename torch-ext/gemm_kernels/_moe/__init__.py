"""Routing and expert layers."""
