/* routes.h: which path does what. Thread: the loop. */
#pragma once

#include "server/http/exchange.h"

/* Sets the exchange's route and the names in its question, or fails it. */
void routes_find(struct exchange *exchange, const char *method);

/* For an Allow header. */
const char *route_methods(const struct route *route);
