# What `run` does inside the node's namespaces.
set -euo pipefail
source "$PROJECT/tests/node/cluster.sh"
IMAGE=localhost/fleet-metrics:$("$BINARY" version | cut -d ' ' -f 2)
SCRAPING=(--scrape-kubelets --scrape-interval=2s)

fleet_metrics() { "$BINARY" "$@" >fleet-metrics.out 2>&1 || fail "fleet-metrics $*: $(cat fleet-metrics.out)"; }
is_gone() { [ -z "$("$1" get "${@:2}" --ignore-not-found -o name)" ]; }
pods_of() { host -n "$1" get pods -o name; }

# The burner is limited to 200m, and uses it all.
shows_burner() { "$1" top pod burner --no-headers | awk '{ print; cpu = $2 + 0 } END { exit !(cpu >= 120 && cpu <= 260) }'; }

list_member() { # CLUSTER SPEC
  "$1" apply -f "$PROJECT/tests/node/cluster-crd.yaml" >/dev/null
  "$1" wait --for=condition=Established crd/clusters.cluster.karmada.io >/dev/null
  echo "{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: node}, spec: $2,
    status: {conditions: [{type: Ready, status: 'True'}]}}" | sed '1i ---' | "$1" apply -f - >/dev/null
}

# Does the part of the host's DNS for the control plane, which runs outside any pod here.
resolve() { # NAMESPACE SERVICE
  eventually "the Service $2 exists" host -n "$1" get service "$2"
  echo "$(host -n "$1" get service "$2" -o 'jsonpath={.spec.clusterIP}') $2.$1.svc.cluster.local" >>/etc/hosts
}

start_clusters
eventually "a container burns CPU" host run burner --image=localhost/helper:1 --command \
  --overrides='[{"op": "add", "path": "/spec/containers/0/resources", "value": {"limits": {"cpu": "200m"}}}]' \
  --override-type=json -- /bin/sh -c 'while :; do :; done'

echo "== One cluster is the host, the control plane and the member"
host create namespace karmada-cluster >/dev/null
host -n karmada-cluster create serviceaccount reader >/dev/null
host apply -f "$PROJECT/manifests/member" >/dev/null
for role in member scrape-kubelets control-plane; do
  host create clusterrolebinding "reader-$role" --clusterrole="fleet-metrics-$role" --serviceaccount=karmada-cluster:reader >/dev/null
done
host -n karmada-cluster create secret generic node --from-file=caBundle=ca.crt \
  --from-literal=token="$(host -n karmada-cluster create token reader)" >/dev/null
list_member host "{apiEndpoint: 'https://$NODE_IP:6443', secretRef: {namespace: karmada-cluster, name: node}}"
fleet_metrics enable --kubeconfig=host.kubeconfig --image="$IMAGE" -- "${SCRAPING[@]}"
fleet_metrics status --kubeconfig=host.kubeconfig
eventually "kubectl top shows the burner" shows_burner host
cat last.out
servers=$(pgrep -f '^/bin/fleet-metrics')
for pid in $servers; do
  grep -q $'^Uid:\t65532' "/proc/$pid/status" || fail "a pod runs as root"
  grep -q '^[^ ]* / [^ ]* ro,' "/proc/$pid/mounts" || fail "a pod's root is writable"
  [ -s "/proc/$pid/root/var/run/secrets/kubernetes.io/serviceaccount/token" ] || fail "a pod has no service account"
done
echo "ok: $(wc -w <<<"$servers") pods run with their service account, as 65532, and read-only"
host get --raw "/api/v1/namespaces/fleet-metrics/services/fleet-metrics:metrics/proxy/metrics" >metrics.out
# The pools together get half of its 2Gi.
awk '/^fleet_metrics_memory_limit_bytes/ { sum += $2 } END { exit sum != 2^30 }' metrics.out || fail "the container's limit was not read"

before=$(pods_of fleet-metrics)
while [ ! -e rolled ]; do
  host get --raw /apis/metrics.k8s.io/v1beta1/namespaces/default/pods >/dev/null 2>>errors.out && echo >>answers.out || echo >>failures.out
done &
asking=$!
fleet_metrics enable --kubeconfig=host.kubeconfig --image="$IMAGE" -- "${SCRAPING[@]}" --max-age=5s
for pod in $before; do eventually "the old $pod has gone" is_gone host -n fleet-metrics "$pod"; done
sleep 5
touch rolled
wait $asking
[ ! -e failures.out ] || fail "$(wc -l <failures.out) queries failed during the roll: $(sort errors.out | uniq -c)"
echo "ok: $(wc -l <answers.out) queries during the roll, and no error"

fleet_metrics disable --kubeconfig=host.kubeconfig --force
eventually "disable leaves no namespace" is_gone host namespace fleet-metrics
! host get apiservices,clusterroles,clusterrolebindings,roles,rolebindings -A -l fleet-metrics/installed-for -o name | grep . || fail "objects are left"

echo "== Karmada's usual layout, with a member that only its agent reaches"
site=(--kubeconfig=host.kubeconfig --karmada-kubeconfig=control-plane.kubeconfig)
list_member control_plane "{syncMode: Pull}"
resolve fleet-metrics fleet-metrics &
fleet_metrics enable "${site[@]}" --image="$IMAGE" --agents -- "${SCRAPING[@]}"
certify karmada-agent ca /CN=system:karmada:agent:node/O=system:karmada:agents
write_kubeconfig karmada-agent 5443 karmada-agent
control_plane create clusterrole status --verb=update --resource=clusters.cluster.karmada.io/status --resource-name=node >/dev/null
control_plane create clusterrolebinding status --clusterrole=status --user=system:karmada:agent:node >/dev/null
host create namespace karmada-system >/dev/null
host -n karmada-system create secret generic karmada-kubeconfig --from-file=karmada-kubeconfig=karmada-agent.kubeconfig >/dev/null
"$BINARY" agent --dry-run --image="$IMAGE" --allow-node-proxy | host apply -f - >/dev/null
eventually "kubectl top shows the burner through the agent" shows_burner control_plane
has_met_both() { [ "$(host -n fleet-metrics-agent logs deployment/fleet-metrics-agent | grep -c '"connected"')" = 2 ]; }
eventually "the agent has met both replicas" has_met_both
fleet_metrics disable "${site[@]}" --force
eventually "disable leaves no namespace on the control plane" is_gone control_plane namespace fleet-metrics

echo "== The Deployment of karmada-metrics-adapter, with only its image changed"
certify adapter ca /CN=adapter DNS:karmada-metrics-adapter.karmada-system.svc
host -n karmada-system create secret generic karmada-metrics-adapter-config --from-file=karmada.config=control-plane.kubeconfig >/dev/null
host -n karmada-system create secret generic karmada-metrics-adapter-cert \
  --from-file=ca.crt --from-file=tls.crt=adapter.crt --from-file=tls.key=adapter.key >/dev/null
host apply -f "${ADAPTER_MANIFEST:-$PROJECT/tests/node/adapter.yaml}" >/dev/null
change_image=$(sed -n '/^kubectl .* patch deployment/,/}\]/p' "$PROJECT/docs/migrating.md")
KUBECONFIG=host.kubeconfig bash -c "${change_image/IMAGE/$IMAGE}" >/dev/null
eventually "it turns Ready on port 443" host -n karmada-system rollout status deployment/karmada-metrics-adapter --timeout=5s
resolve karmada-system karmada-metrics-adapter
control_plane create namespace karmada-system >/dev/null
control_plane -n karmada-system create service externalname karmada-metrics-adapter \
  --external-name=karmada-metrics-adapter.karmada-system.svc.cluster.local >/dev/null
sed "s/namespace: fleet-metrics/namespace: karmada-system/; s/name: fleet-metrics/name: karmada-metrics-adapter/
  s/insecureSkipTLSVerify: true/caBundle: $(base64 -w0 ca.crt | sed 's|/|\\/|g')/" "$PROJECT/manifests/api-services.yaml" | control_plane apply -f - >/dev/null
lists_member() { "$BINARY" clusters --kubeconfig=control-plane.kubeconfig | grep '^node .*Pull mode'; }
eventually "it answers through the aggregator" lists_member
echo "All passed."
