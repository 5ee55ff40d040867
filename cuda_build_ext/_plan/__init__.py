"""Pure translation of a request and the choices into command lines."""
