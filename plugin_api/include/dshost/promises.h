/* What a listener may promise, so that the core need not provide for the opposite.
 *
 * Add DSH_EVENT_BIT(promise) to the subscriptions, or in C++ call on(promise, {}).
 */
#ifndef DSHOST_PROMISES_H
#define DSHOST_PROMISES_H

#include <dshost/callback.h>

enum {
  /* It calls no log_metric in AFTER_BACKWARD, BEFORE_UPDATE or STEP_END. If all who listen to those
   * promise this, ranks exchange a training row's metrics during backward, and do not stop for it.
   */
  DSH_PROMISE_NO_STEP_METRICS = 63
};

#endif
