{{- if and .Values.existingConfigMap (or .Values.apiServer.host .Values.clusterCIDR) }}
{{- fail "existingConfigMap takes the place of apiServer.host and clusterCIDR: set one or the others" }}
{{- else if not (or .Values.existingConfigMap .Values.apiServer.host) }}
{{- fail "set apiServer.host to the API server's real address, as in kubectl cluster-info: its ClusterIP leads nowhere until Sluice runs" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "sluice.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "sluice.labels" . | nindent 6 }}
  {{- with .Values.updateStrategy }}
  updateStrategy:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "sluice.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        kubectl.kubernetes.io/default-container: sluice
        {{- if .Values.config }}
        # A new configuration rolls the pods.
        sluice/config: {{ include "sluice.config" . | sha256sum | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      priorityClassName: system-node-critical
      hostNetwork: true
      # The cluster's DNS is a Service, which does not work before Sluice runs.
      dnsPolicy: Default
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if .Values.sysctls.enabled }}
      initContainers:
        # Only a privileged container can write /proc/sys. This one sets the
        # conntrack sysctls and route_localnet, and exits.
        - name: sysctls
          {{- include "sluice.program" . | nindent 10 }}
          args:
            - --init-only
            {{- with include "sluice.args" . | trim }}
            {{- . | nindent 12 }}
            {{- end }}
          {{- with include "sluice.env" . | trim }}
          env:
            {{- . | nindent 12 }}
          {{- end }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          {{- if .Values.config }}
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
          {{- end }}
      {{- end }}
      containers:
        - name: sluice
          {{- include "sluice.program" . | nindent 10 }}
          args:
            - --hostname-override=$(NODE_NAME)
            {{- if not .Values.config }}
            - --cluster-cidr=$(CLUSTER_CIDR)
            # What the kubelet gives this priority class; less takes SYS_RESOURCE.
            - --oom-score-adj=-997
            {{- if .Values.monitoring.podMonitor.enabled }}
            - --metrics-bind-address=0.0.0.0:10249
            {{- end }}
            {{- end }}
            {{- with include "sluice.args" . | trim }}
            {{- . | nindent 12 }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- if not .Values.config }}
            - name: CLUSTER_CIDR
              {{- include "sluice.setting" (list . "clusterCIDR" .Values.clusterCIDR) | nindent 14 }}
            {{- end }}
            # The API server's real address: its ClusterIP leads nowhere until
            # Sluice has written the rules for it.
            - name: KUBERNETES_SERVICE_HOST
              {{- include "sluice.setting" (list . "apiHost" .Values.apiServer.host) | nindent 14 }}
            - name: KUBERNETES_SERVICE_PORT
              {{- include "sluice.setting" (list . "apiPort" .Values.apiServer.port) | nindent 14 }}
            {{- with include "sluice.env" . | trim }}
            {{- . | nindent 12 }}
            {{- end }}
          readinessProbe:
            httpGet: {path: /readyz, {{ include "sluice.health" . }}}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, {{ include "sluice.health" . }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              # NET_ADMIN for rules and conntrack; NET_RAW because the legacy
              # backend talks to the kernel through a raw socket.
              add: [NET_ADMIN, NET_RAW]
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: run, mountPath: /run/sluice}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.config }}
            - {name: config, mountPath: /etc/sluice, readOnly: true}
            {{- end }}
      volumes:
        {{- if .Values.config }}
        - name: config
          configMap: {name: {{ .Release.Name }}-config}
        {{- end }}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: run
          emptyDir: {medium: Memory}
        - name: tmp
          emptyDir: {medium: Memory}
