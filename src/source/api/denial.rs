//! How adapters say that a series is not their own. Any other error is a failure.

use crate::model::failure::Failure;

/// A status, and the pieces that its message holds.
const DENIALS: [(u16, &[&str]); 10] = [
    (404, &[]),
    // Stackdriver, for any object other than a pod or a node.
    (501, &[]),
    // Stackdriver, for a selector that is meant for another adapter.
    (400, &["Metric label: ", " is not allowed"]),
    // KEDA answers everything with 500. These are: no ScaledObject is named, the selector is of a
    // kind that names none, there is no such ScaledObject, and it has no such trigger.
    (500, &["scaledObject name is not specified"]),
    (500, &["invalid selector: "]),
    (500, &["ScaledObject.keda.sh \"", "\" not found"]),
    (500, &["scaledObject not found in the cache"]),
    (500, &["no matching metrics found for "]),
    // Datadog's cluster agent does the same.
    (500, &["DatadogMetric not found for metric name"]),
    (500, &["ExternalMetric does not follow DatadogMetric format"]),
];

pub fn is_denial(failure: &Failure) -> bool {
    let Failure::Status { code, message } = failure else { return false };
    DENIALS.iter().any(|(own, pieces)| own == code && pieces.iter().all(|it| message.contains(it)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_failure_is_no_denial() {
        let keda = "rpc error: code = Unknown desc = error when getting metric values";
        for (code, message, expected) in [
            (404, "", true),
            (501, "", true),
            (
                500,
                &format!("{keda} error getting scalers ScaledObject.keda.sh \"orders\" not found"),
                true,
            ),
            (500, &format!("{keda} no matching metrics found for s0-orders"), true),
            (500, &format!("{keda} error getting scalers Secret \"rabbitmq\" not found"), false),
            (500, &format!("{keda} metric:s0-orders encountered error"), false),
            (
                500,
                "timeout while waiting to establish gRPC connection to KEDA Metrics Service server",
                false,
            ),
            (500, "Internal error occurred: unable to fetch metrics", false),
            (503, "scaledObject name is not specified", false),
            (400, "distributions are not supported", false),
        ] {
            assert_eq!(is_denial(&Failure::status(code, message)), expected, "{code} {message}");
        }
    }
}
