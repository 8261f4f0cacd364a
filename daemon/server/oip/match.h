/* match.h: turns a call's named tensors into a request of a model. Thread: the loop. */
#pragma once

#include "server/oip/call.h"
#include "server/oip/models.h"

/* Fills a request that has begun, and lists the call's outputs if it has none. */
gpud_status match_tensors(struct oip_call *call, const struct model_view *model, gpud_error *err);
