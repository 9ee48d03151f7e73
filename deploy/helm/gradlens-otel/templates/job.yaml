{{/*
Takes the root and the job's name.
Nothing here may depend on the chart's version, or each upgrade would restart training.
*/}}
{{- define "gradlens.jobSpec" -}}
{{- $root := index . 0 }}{{ $job := $root.Values.job }}{{ $name := include "gradlens.name" $root -}}
completionMode: Indexed
completions: {{ int $job.nodes }}
parallelism: {{ int $job.nodes }}
template:
  metadata:
    labels:
      {{- include "gradlens.selector" $root | nindent 6 }}
      gradlens-otel/scrape: "true"
      {{- $given := merge dict (default dict $job.podLabels) (default dict $root.Values.commonLabels) }}
      {{- with omit $given "app.kubernetes.io/name" "app.kubernetes.io/instance" "gradlens-otel/scrape" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    {{- if or $job.podAnnotations (not $root.Values.operator.enabled) }}
    annotations:
      {{- if not (or $root.Values.operator.enabled (hasKey (default dict $job.podAnnotations) "prometheus.io/scrape")) }}
      # With no port named here, each declared port is scraped.
      prometheus.io/scrape: "true"
      {{- end }}
      {{- with $job.podAnnotations }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    {{- end }}
  spec:
    subdomain: {{ $name }}
    restartPolicy: Never
    terminationGracePeriodSeconds: {{ int $job.terminationGracePeriodSeconds }}
    automountServiceAccountToken: {{ default false $job.automountServiceAccountToken }}
    {{- range list "serviceAccountName" "affinity" "priorityClassName" "runtimeClassName" "schedulerName" }}
    {{- if get $job . }}
    {{ . }}: {{ toJson (get $job .) }}
    {{- end }}
    {{- end }}
    enableServiceLinks: false
    imagePullSecrets: {{ toJson $job.imagePullSecrets }}
    nodeSelector: {{ toJson $job.nodeSelector }}
    tolerations: {{ toJson $job.tolerations }}
    securityContext:
      runAsNonRoot: true
      runAsUser: {{ int $job.runAsUser }}
      runAsGroup: {{ int $job.runAsUser }}
      fsGroup: {{ int $job.runAsUser }}
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: trainer
        image: {{ required "job.image is needed: an image with your code, torch and gradlens-otel." $job.image | quote }}
        {{- if not $job.command }}{{ fail "job.command is needed: the script that torchrun starts, and its arguments." }}{{ end }}
        command:
          - gradlens-otel
          - run
          {{- with $job.resumeWith }}
          - --resume-with
          {{- /* Kubernetes expands $(NAME) here, and reads $$ as $. */}}
          - {{ replace "$" "$$" . | toJson }}
          {{- end }}
          - --
          - torchrun
          - --nnodes={{ int $job.nodes }}
          - --nproc-per-node={{ int $job.processesPerNode }}
          - --node-rank=$(JOB_COMPLETION_INDEX)
          - --master-addr={{ index . 1 }}-0.{{ $name }}
          - --master-port=29500
        args: {{ toJson $job.command }}
        ports:
          {{- include "gradlens.ports" $job.processesPerNode | trim | nindent 10 }}
        env:
          {{- $env := dict "GRADLENS_HOST" "0.0.0.0" "GRADLENS_HANDLE_SIGTERM" "1" "GRADLENS_DIRECTORY" "/runs" }}
          {{- $_ := set $env "GRADLENS_RUN" (default $root.Release.Name $job.run) }}
          {{- /* torch asks for the user's name and a home for its caches, and the image may know neither. */}}
          {{- $_ := merge $env (dict "HOME" "/tmp" "USER" "trainer") }}
          {{- if $root.Values.token.secretName }}{{ $_ := set $env "GRADLENS_TOKEN_FILE" "/etc/gradlens/token" }}{{ end }}
          {{- /* As a variable, since a torchrun that lacks the flag would refuse it. */}}
          {{- $_ := set $env "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" (max 30 (sub $job.terminationGracePeriodSeconds 5)) }}
          {{- range $job.env }}{{ $_ := unset $env .name }}{{ end }}
          {{- range $key, $value := $env }}
          - {name: {{ $key }}, value: {{ quote $value }}}
          {{- end }}
          - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          {{- range $job.env }}
          - {{ toJson . }}
          {{- end }}
        {{- range list "envFrom" "imagePullPolicy" }}
        {{- if get $job . }}
        {{ . }}: {{ toJson (get $job .) }}
        {{- end }}
        {{- end }}
        resources: {{ toJson $job.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: {{ $job.readOnlyRootFilesystem }}
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: runs, mountPath: /runs}
          - {name: tmp, mountPath: /tmp}
          - {name: shm, mountPath: /dev/shm}
          {{- if $root.Values.token.secretName }}
          - {name: token, mountPath: /etc/gradlens, readOnly: true}
          {{- end }}
          {{- range $job.volumeMounts }}
          - {{ toJson . }}
          {{- end }}
    volumes:
      {{- if $job.persistence.enabled }}
      - {name: runs, persistentVolumeClaim: {claimName: {{ default $name $job.persistence.existingClaim | quote }}}}
      {{- else }}
      - {name: runs, emptyDir: {}}
      {{- end }}
      - {name: tmp, emptyDir: {}}
      - {name: shm, emptyDir: {medium: Memory{{ with $job.shmSize }}, sizeLimit: {{ quote . }}{{ end }}}}
      {{- with $root.Values.token.secretName }}
      - name: token
        secret:
          secretName: {{ quote . }}
          items: [{key: {{ quote $root.Values.token.key }}, path: token}]
      {{- end }}
      {{- range $job.volumes }}
      - {{ toJson . }}
      {{- end }}
{{- end }}

{{- if and .Values.job.enabled (ne (toString .Values.enabled) "false") }}
{{- $name := include "gradlens.name" . }}
{{- include "gradlens.checkResuming" .Values.job }}
{{- /* A Job's pods cannot be changed, so other pods get another Job. */}}
{{- $jobName := printf "%s-%s" $name (include "gradlens.jobSpec" (list . "job") | sha256sum | trunc 6) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $jobName }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradlens.labels" . | nindent 4 }}
spec:
  {{- if kindIs "invalid" .Values.job.backoffLimit }}
  backoffLimit: {{ min 2147483647 (mul .Values.job.restarts .Values.job.nodes) }}
  {{- else }}
  backoffLimit: {{ int .Values.job.backoffLimit }}
  {{- end }}
  {{- if and .Values.job.resumeWith (semverCompare ">=1.29.0-0" .Capabilities.KubeVersion.Version) }}
  # A pod that is being stopped may still save, so the next one waits for it before it picks a checkpoint.
  podReplacementPolicy: Failed
  {{- end }}
  {{- include "gradlens.jobSpec" (list . $jobName) | nindent 2 }}
---
# Gives the pods the names by which they find the first one.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradlens.labels" . | nindent 4 }}
    {{- if (.Values.serviceMonitor).enabled }}
    gradlens-otel/scrape: "true"
    {{- end }}
spec:
  clusterIP: None
  {{- if (.Values.serviceMonitor).enabled }}
  ports:
    {{- range until (int .Values.job.processesPerNode) }}
    - {name: gradlens-{{ . }}, port: {{ add 19640 . }}}
    {{- end }}
  {{- end }}
  publishNotReadyAddresses: true
  selector:
    {{- include "gradlens.selector" . | nindent 4 }}
{{- with .Values.job.persistence }}
{{- if and .enabled (not .existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gradlens.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ include "gradlens.accessMode" $ }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .size }}
{{- end }}
{{- end }}
{{- end }}
