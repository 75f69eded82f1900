# Starts a cluster of one real node, and a second API server as a separate control plane.

NODE_IP=198.51.100.1
SERVICES=203.0.113.0/24

fail() {
  echo "FAILED: $*" >&2
  host get pods -A -o wide >&2 || true
  host get events -A --field-selector type=Warning,reason!=MissingClusterDNS 2>&1 | tail -n 15 >&2
  tail -n 5 /var/log/pods/{fleet-metrics,karmada}*/*/*.log kubelet.log containerd.log 2>/dev/null | cut -c 1-400 >&2
  exit 1
}

eventually() { # WHAT COMMAND...
  local deadline=$((SECONDS + 120))
  until "${@:2}" >last.out 2>&1; do
    ((SECONDS < deadline)) || fail "$1: $(tail -n 5 last.out)"
    sleep 0.5
  done
  echo "ok: $1"
}

host() { kubectl --kubeconfig=host.kubeconfig --cache-dir=cache "$@"; }
control_plane() { kubectl --kubeconfig=control-plane.kubeconfig --cache-dir=cache "$@"; }
daemon() { "${@:2}" >"$1.log" 2>&1 & }

certify() { # NAME CA SUBJECT [NAMES]
  local key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout "$1.key" -out "$1.crt" -subj "$3" -days 1)
  [ "$1" = "$2" ] || key+=(-CA "$2.crt" -CAkey "$2.key" -addext basicConstraints=CA:FALSE -addext "subjectAltName=${4:-DNS:client}")
  openssl req -x509 "${key[@]}" 2>/dev/null
}

write_kubeconfig() { # NAME PORT CERTIFICATE
  cat >"$1.kubeconfig" <<END
apiVersion: v1
kind: Config
current-context: own
contexts: [{name: own, context: {cluster: own, user: own}}]
clusters: [{name: own, cluster: {server: "https://$NODE_IP:$2", certificate-authority-data: $(base64 -w0 ca.crt)}}]
users: [{name: own, user: {client-certificate-data: $(base64 -w0 "$3.crt"), client-key-data: $(base64 -w0 "$3.key")}}]
END
}

start_api_server() { # NAME PORT CONTROLLERS
  write_kubeconfig "$1" "$2" admin
  daemon "$1" kube-apiserver --etcd-servers=http://127.0.0.1:2379 --etcd-prefix="/$1" --secure-port="$2" \
    --advertise-address=$NODE_IP --service-cluster-ip-range=$SERVICES --authorization-mode=RBAC \
    --client-ca-file=ca.crt --tls-cert-file=serving.crt --tls-private-key-file=serving.key \
    --service-account-issuer="https://$1" --service-account-key-file=serving.crt --service-account-signing-key-file=serving.key \
    --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key --kubelet-preferred-address-types=InternalIP \
    --requestheader-client-ca-file=proxy-ca.crt --requestheader-username-headers=X-Remote-User \
    --requestheader-group-headers=X-Remote-Group --requestheader-extra-headers-prefix=X-Remote-Extra- \
    --proxy-client-cert-file=proxy.crt --proxy-client-key-file=proxy.key
  eventually "the $1 answers" kubectl --kubeconfig="$1.kubeconfig" get --raw /readyz
  daemon "$1-controllers" kube-controller-manager --kubeconfig="$1.kubeconfig" --leader-elect=false --secure-port=0 \
    --service-account-private-key-file=serving.key --root-ca-file=ca.crt --controllers="$3"
}

# A shell and sleep, for the pods' sandboxes and for a container that burns CPU.
load_helper_image() {
  local program file
  for program in /bin/sh /bin/sleep; do
    for file in $program $(ldd $program | grep -o '/[^ ]*'); do install -D "$file" "helper-root$file"; done
  done
  umoci init --layout helper
  umoci new --image helper:1
  umoci insert --image helper:1 helper-root /
  umoci config --image helper:1 --config.entrypoint /bin/sleep --config.entrypoint infinity
  tar -C helper -c . | ctr --namespace k8s.io images import --base-name localhost/helper - >/dev/null
}

start_node() {
  local controller
  for controller in /sys/fs/cgroup/*/cgroup.procs /sys/fs/cgroup/cgroup.procs; do
    [ ! -e "$controller" ] || mkdir -p "${controller%/*}/$CGROUP"
  done
  for controller in cpus mems; do
    [ ! -e /sys/fs/cgroup/cpuset ] || cat "/sys/fs/cgroup/cpuset/cpuset.$controller" >"/sys/fs/cgroup/cpuset/$CGROUP/cpuset.$controller"
  done
  mkdir cni
  echo '{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods", "isGateway": true, "hairpinMode": true,
    "ipam": {"type": "host-local", "subnet": "192.0.2.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}' >cni/pods.conflist
  cat >containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/helper:1"
restrict_oom_score_adj = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$WORK/cni"}
[plugins."io.containerd.internal.v1.opt"]
path = "$WORK/opt"
END
  daemon containerd containerd --config containerd.toml
  eventually "containerd answers" ctr version
  load_helper_image
  ctr --namespace k8s.io images import --base-name localhost/fleet-metrics "$ARCHIVE" >/dev/null
  cat >kubelet.yaml <<END
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, cgroupDriver: cgroupfs, cgroupRoot: /$CGROUP,
 failSwapOn: false, resolvConf: "", evictionHard: {memory.available: 10Mi}, imageGCHighThresholdPercent: 100,
 authentication: {x509: {clientCAFile: $WORK/ca.crt}}}
END
  daemon kubelet kubelet --config=kubelet.yaml --kubeconfig=host.kubeconfig --node-ip=$NODE_IP
  daemon scheduler kube-scheduler --kubeconfig=host.kubeconfig --leader-elect=false --secure-port=0
  daemon proxy kube-proxy --kubeconfig=host.kubeconfig --cluster-cidr=192.0.2.0/24 --conntrack-max-per-core=0
  eventually "the node is Ready" host wait --for=condition=Ready node/node --timeout=1s
}

start_clusters() {
  local folder setting
  hostname node
  ip link set lo up
  ip link add outside type veth peer name nowhere
  ip address add $NODE_IP/24 dev outside
  ip link set outside up
  ip link set nowhere up
  ip route add default dev outside
  for folder in /run /var/lib /var/log; do
    mkdir -p "mounts$folder"
    mount --bind "mounts$folder" $folder
  done
  echo "127.0.0.1 localhost" >hosts
  mount --bind hosts /etc/hosts
  # The kubelet sets these for the whole machine, so it gets copies.
  for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_max{keys,bytes}; do
    [ ! -e "/proc/sys/$setting" ] || { cat "/proc/sys/$setting" >"${setting##*/}" && mount --bind "${setting##*/}" "/proc/sys/$setting"; }
  done
  mount --make-rshared /

  certify ca ca /CN=ca
  certify proxy-ca proxy-ca /CN=proxy-ca
  certify proxy proxy-ca /CN=front-proxy
  certify admin ca /CN=admin/O=system:masters
  certify serving ca /CN=api "IP:$NODE_IP,IP:${SERVICES%0/*}1"
  daemon etcd etcd --data-dir=etcd --unsafe-no-fsync
  start_api_server host 6443 '*'
  start_api_server control-plane 5443 namespace,serviceaccount,serviceaccount-token,garbagecollector
  start_node
}
